#include "train_sphere/map.h"

#include <algorithm>
#include <iomanip>
#include <iostream>

#include <ATen/ATen.h>

#include "common/picture.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

constexpr int64_t kWidth = 720;
constexpr int64_t kMapHeight = 361;

// [rows, columns, 3]: from blue at -1 through white to red at 1.
Tensor coloured(const Tensor& values) {
  const Tensor amount = values.clamp(-1, 1).unsqueeze(2);
  const Tensor strongest =
      at::where(amount < 0, at::tensor({24.0F, 80.0F, 165.0F}), at::tensor({185.0F, 28.0F, 40.0F}));
  return at::lerp(at::full({}, 250.0F), strongest, amount.abs());
}

}  // namespace

void draw_maps(const std::filesystem::path& path, const std::vector<Map>& maps,
               const ops::SphereGrid& grid) {
  constexpr float kGrey = 150;
  const Tensor first = maps.front().field.cpu();
  const Tensor is_known = first.isfinite().to(at::kFloat);
  const auto middle =
      (ops::quadrature_s2(first.nan_to_num(), grid) / ops::quadrature_s2(is_known, grid))
          .nan_to_num()
          .item<double>();
  const double range =
      std::max((first - middle).nan_to_num().abs().max().item<double>() * 0.8, 1e-30);
  const ops::ResamplePlan to_pixels(grid, {kMapHeight, kWidth});
  std::vector<Tensor> strips;
  for (const auto& [title, field, is_difference] : maps) {
    const double white = is_difference ? 0 : middle;
    const bool is_size = is_difference && !(field < 0).any().item<bool>();
    strips.push_back(caption(
        c10::str(title, ": ", std::setprecision(std::abs(white) < range && range < 1000 ? 3 : 6),
                 is_size ? 0 : white - range, is_size ? " (white) to " : " (blue) to ",
                 white + range, " (red)"),
        kWidth));
    const Tensor values = ops::resample_s2(((field.cpu() - white) / range).nan_to_num(), to_pixels);
    const Tensor is_missing = ops::resample_s2(1 - is_known, to_pixels) > 0.5;
    // Longitude 0 is in the middle, as on most world maps.
    strips.push_back(
        coloured(values).masked_fill(is_missing.unsqueeze(2), kGrey).roll(kWidth / 2, 1));
  }
  if (!write_png(path, at::cat(strips))) {
    std::cerr << path.filename().string() << " needs a build with stb (Debian: libstb-dev)\n";
  }
}

}  // namespace offgrid::examples
