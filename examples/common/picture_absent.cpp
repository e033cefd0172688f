// Takes the place of picture.cpp in a build without stb.
#include <ATen/ops/full.h>

#include "common/picture.h"

namespace offgrid::examples {

// NOLINTNEXTLINE(performance-unnecessary-value-param): picture.cpp edits its copy.
at::Tensor caption(std::string /*text*/, int64_t width) {
  return at::full({kCaptionHeight, width, 3}, 255.0F);
}

bool write_png(const std::filesystem::path& /*path*/, const at::Tensor& /*picture*/) {
  return false;
}

}  // namespace offgrid::examples
