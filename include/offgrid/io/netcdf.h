// Global fields on a latitude-longitude grid, from NetCDF files that follow the CF conventions.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace offgrid::io {

struct GlobalFields {
  at::Tensor values;  ///< float32 [time, channel, nlat, nlon], unpacked
  /// For each channel. A variable with levels has one for each: "t[0]", "t[1]" and so on.
  std::vector<std::string> names;
  std::vector<std::string> units;  ///< empty where the file names none
  at::Tensor latitudes;            ///< float64 degrees north, falling
  at::Tensor longitudes;           ///< float64 degrees east, rising from the first at or after 0
};

/// Whether this build has the optional netcdf-c. Without it, read_netcdf throws and says so.
bool has_netcdf();

/// Reads the named variables, or all that have latitude and longitude. Axes may be in any order and
/// direction, and longitudes may start anywhere. Steps keep the file's order, and a variable
/// without time is repeated for each. A missing value, a regional grid or a truncated file throws
/// `c10::Error` naming the file and the cause.
GlobalFields read_netcdf(const std::filesystem::path& path,
                         const std::vector<std::string>& variables = {});

}  // namespace offgrid::io
