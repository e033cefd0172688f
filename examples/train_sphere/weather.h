// A sequence of global fields, generated or read from a file.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "offgrid/ops/sphere.h"

namespace offgrid::examples {

struct Weather {
  std::string name;
  at::Tensor fields;  // float32 [steps, channels, nlat, nlon]
  std::vector<std::string> channels;
  ops::SphereGrid grid;
};

// Highs and lows that ride on jet streams, as they grow and fade.
Weather generate_weather();

// From .npy, or else NetCDF. Without `grid`, a NetCDF file's latitudes name it, and an array's is
// equiangular.
Weather read_weather(const std::filesystem::path& path, const std::vector<std::string>& variables,
                     const std::optional<std::string>& grid);

}  // namespace offgrid::examples
