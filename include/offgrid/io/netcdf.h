// Global fields on a latitude-longitude grid, from NetCDF files that follow the CF conventions.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace offgrid::io {

struct GlobalFields {
  at::Tensor values;  ///< float32 [time, channel, nlat, nlon], unpacked, with NaN where missing
  /// For each channel. A variable with levels has one for each, named by the level's value and in
  /// rising order: "t[500]", "t[850]".
  std::vector<std::string> names;
  std::vector<std::string> units;  ///< empty where the file names none
  /// For each channel, where its level stands among its variable's in the file.
  std::vector<int64_t> stored_levels;
  at::Tensor latitudes;   ///< float64 degrees north, falling
  at::Tensor longitudes;  ///< float64 degrees east, rising from the first at or after 0
  /// float64 [time], strictly rising. Undefined if the file has no time coordinate.
  at::Tensor times;
  /// Such as "hours since 1900-01-01". Dates, and units of a fixed length, become hours.
  std::string time_units;
  /// int64 [time], rising from 0: each time's number on the file's regular clock, so that a gap
  /// shows as a jump. Monthly and yearly data count calendar months and years. Without a time
  /// coordinate, it counts 0, 1, 2 and so on.
  at::Tensor steps;
};

/// Whether this build has the optional netcdf-c. Without it, read_netcdf throws and says so.
bool has_netcdf();

/// Reads the named variables, or all that have latitude and longitude. Axes may be in any order and
/// direction, and longitudes may start anywhere. A variable without time is repeated for each step.
/// Throws `c10::Error`, naming the file and the cause, for longitudes that do not circle the globe,
/// an axis that could be time or levels, two time axes, a repeated time, or a truncated file.
GlobalFields read_netcdf(const std::filesystem::path& path,
                         const std::vector<std::string>& variables = {});

}  // namespace offgrid::io
