// Pictures as tensors: [rows, columns, 3], from 0 to 255. They need the optional stb.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include <ATen/core/Tensor.h>

namespace offgrid::examples {

constexpr int64_t kCaptionHeight = 30;

// One line of dark text on white.
at::Tensor caption(std::string text, int64_t width);

// Returns false, and writes nothing, in a build without stb.
bool write_png(const std::filesystem::path& path, const at::Tensor& picture);

}  // namespace offgrid::examples
