// A picture of one forecast.
#pragma once

#include <filesystem>
#include <string>

#include "offgrid/ops/sphere.h"

namespace offgrid::examples {

// Writes a PNG with three world maps on one colour scale: truth, forecast and error. The fields are
// [nlat, nlon], and are grey where the truth is NaN. Returns false in a build without the optional
// stb.
bool draw_forecast(const std::filesystem::path& path, const at::Tensor& truth,
                   const at::Tensor& forecast, const ops::SphereGrid& grid,
                   const std::string& channel);

}  // namespace offgrid::examples
