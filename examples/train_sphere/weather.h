// A sequence of global fields, generated or read from a file.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace offgrid::examples {

struct Weather {
  std::string name;
  at::Tensor fields;  // float32 [times, channels, nlat, nlon], with NaN where missing
  at::Tensor steps;   // int64 [times], rising; a gap in time is a jump
  std::vector<std::string> channels;
  // Those that only a NetCDF file has:
  std::vector<std::string> units;
  std::vector<int64_t> stored_levels;
  at::Tensor latitudes;
  std::optional<double> step_hours;
};

// Highs and lows that ride on jet streams, as they grow and fade, on an equiangular grid.
Weather generate_weather();

// Whether `path` is a .npy array, whose channels have no names. Anything else is NetCDF.
bool is_array(const std::filesystem::path& path);

Weather read_weather(const std::filesystem::path& path, const std::vector<std::string>& variables);

// Of a global grid whose latitudes follow no named rule.
constexpr const char* kOwnGrid = "own";

// The kind of grid that has these latitudes, in degrees. None if they do not span the globe.
std::optional<std::string> grid_with(const at::Tensor& latitudes);

}  // namespace offgrid::examples
