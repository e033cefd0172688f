#include "train_sphere/map.h"

#include <algorithm>
#include <iomanip>
#include <vector>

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

bool draw_forecast(const std::filesystem::path& path, const Tensor& truth, const Tensor& forecast,
                   const ops::SphereGrid& grid, const std::string& channel) {
  constexpr float kGrey = 150;
  const Tensor is_known = truth.isfinite().to(at::kFloat);
  const auto middle =
      (ops::quadrature_s2(truth.nan_to_num(), grid) / ops::quadrature_s2(is_known, grid))
          .nan_to_num()
          .item<double>();
  const double range =
      std::max((truth - middle).nan_to_num().abs().max().item<double>() * 0.8, 1e-30);
  const ops::ResamplePlan to_pixels(grid, {kMapHeight, kWidth});
  std::vector<Tensor> strips;
  const auto add = [&](const std::string& title, const Tensor& field, double white) {
    strips.push_back(
        caption(c10::str(title, ": ", std::setprecision(std::abs(white) < range ? 3 : 6),
                         white - range, " (blue) to ", white + range, " (red)"),
                kWidth));
    const Tensor values = ops::resample_s2(((field.cpu() - white) / range).nan_to_num(), to_pixels);
    const Tensor is_missing = ops::resample_s2(1 - is_known.cpu(), to_pixels) > 0.5;
    // Longitude 0 is in the middle, as on most world maps.
    strips.push_back(
        coloured(values).masked_fill(is_missing.unsqueeze(2), kGrey).roll(kWidth / 2, 1));
  };
  add("truth, " + channel, truth, middle);
  add("forecast", forecast, middle);
  add("error", forecast - truth, 0);
  return write_png(path, at::cat(strips));
}

}  // namespace offgrid::examples
