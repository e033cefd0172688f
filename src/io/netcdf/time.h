// A time coordinate in one unit, and the regular clock that it follows.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "offgrid/io/netcdf.h"

#include "io/netcdf/file.h"

namespace offgrid::io {

// The length of a unit such as "days" or "hr". Months and years have no fixed one.
std::optional<double> seconds_in(std::string_view unit);

struct Times {
  std::vector<double> values;  // strictly rising
  std::string units;
  std::string calendar;
  double unit_days = 0;        // if known
  double rounding = 0;         // what the stored type can add to an interval
  std::vector<size_t> stored;  // each one's index in the file
};

// Throws if a time is missing or repeated, or if their order cannot be known.
Times read_times(const NetcdfFile& file, const NetcdfFile::Variable& coordinate);

// Sets all that `fields` says about time.
void set_times(GlobalFields& fields, const Times& times);

}  // namespace offgrid::io
