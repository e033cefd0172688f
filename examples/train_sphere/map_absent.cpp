// Takes the place of map.cpp in a build without stb.
#include "train_sphere/map.h"

namespace offgrid::examples {

bool draw_forecast(const std::filesystem::path& /*path*/, const at::Tensor& /*truth*/,
                   const at::Tensor& /*forecast*/, const ops::SphereGrid& /*grid*/,
                   const std::string& /*channel*/) {
  return false;
}

}  // namespace offgrid::examples
