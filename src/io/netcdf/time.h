// A time coordinate in one unit, and the regular clock that it follows.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/netcdf/file.h"

namespace offgrid::io {

// The length of a unit such as "days" or "hr". Months and years have no fixed one.
std::optional<double> seconds_in(std::string_view unit);

struct Times {
  std::vector<double> values;  // strictly rising
  std::string units;
  std::vector<int64_t> steps;  // as in GlobalFields
  std::vector<size_t> stored;  // each one's index in the file
};

// Throws if a time is missing or repeated, or if their order cannot be known.
Times read_times(const NetcdfFile& file, const NetcdfFile::Variable& coordinate);

}  // namespace offgrid::io
