#pragma once

#include <filesystem>

#include <ATen/core/Tensor.h>

namespace offgrid::examples {

// An SVG of predicted against true force components, or of an even sample of them.
void draw_parity_plot(const std::filesystem::path& path, const at::Tensor& truth,
                      const at::Tensor& predicted);

}  // namespace offgrid::examples
