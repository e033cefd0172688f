// World maps of one channel.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "offgrid/ops/sphere.h"

namespace offgrid::examples {

struct Map {
  std::string title;
  at::Tensor field;            // [nlat, nlon]
  bool is_difference = false;  // so that white is 0
};

// Writes a PNG with the maps on the first one's colour scale, and grey where that is NaN. A build
// without the optional stb only says so.
void draw_maps(const std::filesystem::path& path, const std::vector<Map>& maps,
               const ops::SphereGrid& grid);

}  // namespace offgrid::examples
