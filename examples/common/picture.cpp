#include "common/picture.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <vector>

#include <ATen/ATen.h>

#define STB_IMAGE_WRITE_IMPLEMENTATION
#include <stb_easy_font.h>
#include <stb_image_write.h>

namespace offgrid::examples {

using at::Tensor;

Tensor caption(std::string text, int64_t width) {
  constexpr int kZoom = 2;
  constexpr size_t kLongest = 80;
  // The font draws rectangles, and has printable ASCII alone.
  struct Corner {
    float x;
    float y;
    std::array<float, 2> unused;
  };
  text.resize(std::min(text.size(), kLongest));
  std::ranges::replace_if(text, [](char c) { return c < ' ' || c > '~'; }, '?');
  std::vector<std::array<Corner, 4>> rectangles(16 * kLongest);
  rectangles.resize(
      stb_easy_font_print(3, 4, text.data(), nullptr, rectangles.data(),
                          static_cast<int>(rectangles.size() * sizeof rectangles[0])));
  Tensor strip = at::full({kCaptionHeight, width, 3}, 255.0F);
  const auto pixel = [](float coordinate) { return static_cast<int64_t>(coordinate * kZoom); };
  for (const auto& corners : rectangles) {
    strip.slice(0, pixel(corners[0].y), pixel(corners[2].y))
        .slice(1, pixel(corners[0].x), pixel(corners[2].x))
        .fill_(40);
  }
  return strip;
}

bool write_png(const std::filesystem::path& path, const Tensor& picture) {
  const auto width = static_cast<int>(picture.size(1));
  const Tensor pixels = picture.round().to(at::kByte).contiguous();
  std::ofstream file(path, std::ios::binary);
  const int status = stbi_write_png_to_func(
      [](void* stream, void* bytes, int count) {
        static_cast<std::ofstream*>(stream)->write(static_cast<char*>(bytes), count);
      },
      &file, width, static_cast<int>(picture.size(0)), 3, pixels.const_data_ptr(), 3 * width);
  file.close();
  TORCH_CHECK(status != 0 && file.good(), path.string(), ": cannot be written");
  return true;
}

}  // namespace offgrid::examples
