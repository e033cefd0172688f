#include "train_sphere/forecaster.h"

#include <algorithm>
#include <numbers>
#include <string>

#include <ATen/ATen.h>

namespace offgrid::examples {
namespace {

using at::Tensor;

constexpr int kLevels = 3;

// Longitudes can only be thinned by a whole factor.
ops::SphereGrid coarser(const ops::SphereGrid& grid) {
  return {std::max<int64_t>((grid.nlat() + 1) / 2, 3),
          grid.nlon() / (grid.nlon() % 2 == 0 ? 2 : 1)};
}

// `reach` is in rows of the coarser grid.
nn::DiscreteContinuousConvS2Options link(int64_t inputs, int64_t outputs,
                                         const ops::SphereGrid& from, const ops::SphereGrid& to,
                                         double reach) {
  const auto gaps = static_cast<double>(std::min(from.nlat(), to.nlat()) - 1);
  return nn::DiscreteContinuousConvS2Options(inputs, outputs, {from.nlat(), from.nlon()},
                                             {to.nlat(), to.nlon()}, {3, 3})
      .basis_type("morlet")
      .basis_norm_mode("mean")
      .grid_in(from.latitudes())
      .grid_out(to.latitudes())
      .theta_cutoff(reach * std::numbers::pi / gaps);
}

// [channels, nlat, nlon] -> [channels], by area over the cells that are not NaN.
Tensor mean_of(const Tensor& maps, const ops::SphereGrid& grid) {
  const Tensor is_missing = maps.isnan();
  return ops::quadrature_s2(maps.masked_fill(is_missing, 0), grid, /*normalize=*/true) /
         (1 - ops::quadrature_s2(is_missing.to(maps.dtype()), grid, /*normalize=*/true));
}

// A field that never varies keeps its units.
Tensor spread_of(const Tensor& departures, const ops::SphereGrid& grid) {
  const Tensor spread = mean_of(departures.square(), grid).sqrt();
  return spread.masked_fill(spread == 0, 1).view({-1, 1, 1}).to(at::kFloat);
}

}  // namespace

Forecaster::Forecaster(const ops::SphereGrid& grid, const Tensor& history, int64_t width) {
  const int64_t channels = history.size(1);
  const Tensor climate = history.nanmean(0, /*keepdim=*/false, at::kDouble);
  const Tensor level = mean_of(climate, grid).view({-1, 1, 1});
  const Tensor relief = climate - level;
  const Tensor colatitude = grid.colatitudes().view({1, -1, 1}).expand({1, -1, grid.nlon()});
  climate_ = register_buffer("climate", at::where(climate.isnan(), level, climate).to(at::kFloat));
  scale = register_buffer(
      "scale", spread_of((history - climate_).to(at::kDouble).square().nanmean(0).sqrt(), grid));
  landscape_ = register_buffer("landscape", at::cat({relief.nan_to_num() / spread_of(relief, grid),
                                                     colatitude.cos(), (2 * colatitude).cos()})
                                                .to(at::kFloat));

  ops::SphereGrid outer = grid;
  for (int depth = 0; depth < kLevels; ++depth) {
    const bool is_top = depth == 0;
    const ops::SphereGrid own = is_top ? grid : coarser(outer);
    const int64_t features = width << depth;
    const double reach = is_top ? 2.5 : 1.5;
    const auto add = [&](const char* role, const auto& layer) {
      return register_module(role + std::to_string(depth), layer);
    };
    levels_.push_back(
        {.enter = add("enter", nn::DiscreteContinuousConvS2(
                                   link(is_top ? channels + landscape_.size(0) : features / 2,
                                        features, outer, own, reach))),
         .refine =
             add("refine", nn::DiscreteContinuousConvS2(link(features, features, own, own, 2.5))),
         .leave =
             add("leave", nn::DiscreteContinuousConvTransposeS2(link(
                              features, is_top ? channels : features / 2, own, outer, reach)))});
    outer = own;
  }
  // Training starts from persistence.
  levels_.front().leave->weight.detach().zero_();
}

Tensor Forecaster::forward(const Tensor& fields) {
  const Tensor now = at::where(fields.isnan(), climate_, fields);
  Tensor x = at::cat({(now - climate_) / scale, landscape_.expand({now.size(0), -1, -1, -1})}, 1);
  std::vector<Tensor> entered;
  entered.reserve(levels_.size());
  for (Level& level : levels_) {
    entered.push_back(level.enter(entered.empty() ? x : at::gelu(entered.back())));
  }
  for (int depth = kLevels - 1; depth >= 0; --depth) {
    const Tensor features = depth == kLevels - 1 ? entered[depth] : entered[depth] + x;
    x = levels_[depth].leave(features + levels_[depth].refine(at::gelu(features)));
  }
  return now + scale * x;
}

}  // namespace offgrid::examples
