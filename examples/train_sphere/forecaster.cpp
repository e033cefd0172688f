#include "train_sphere/forecaster.h"

#include <algorithm>
#include <numbers>

#include <ATen/ATen.h>

#include "offgrid/nn/ensemble.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

// The parameters that bypass the network must move far, and against the weight decay.
constexpr double kPace = 10;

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

// [channels, L], for noise of variance 1. The first channel is nearly white, and each of the
// others is smoother. nn::DiffusionNoiseS2 waits for the GPU, so a step with it could not be
// captured.
Tensor noise_amplitudes(int64_t channels, int64_t degrees) {
  const Tensor l = at::arange(degrees, at::kDouble);
  const Tensor smoothing = 0.5 * at::pow(8, at::arange(channels, at::kDouble)).unsqueeze(1);
  const Tensor power = (-smoothing * (l / degrees).square()).exp();
  const Tensor total = ((2 * l + 1) * power).sum(1, /*keepdim=*/true);
  return (2 * std::numbers::pi * power / total).sqrt();
}

}  // namespace

Forecaster::Forecaster(const Design& design, const ops::SphereGrid& grid, const Tensor& longitudes,
                       const Climate& usual, at::Device device) {
  const int64_t channels = usual.mean.size(0);
  const Tensor level = mean_of(usual.mean, grid).view({-1, 1, 1});
  const Tensor relief = usual.mean - level;
  const Tensor colatitude = grid.colatitudes().view({1, -1, 1}).expand({1, -1, grid.nlon()});
  climate =
      register_buffer("climate", at::where(usual.mean.isnan(), level, usual.mean).to(at::kFloat));
  scale = register_buffer("scale", spread_of(usual.variance.sqrt(), grid));
  landscape_ = register_buffer("landscape", at::cat({relief.nan_to_num() / spread_of(relief, grid),
                                                     colatitude.cos(), (2 * colatitude).cos()})
                                                .to(at::kFloat));
  if (design.has_zenith) {
    latitudes_ = (90 - grid.colatitudes().rad2deg()).to(device);
    longitudes_ = longitudes.to(device);
  }
  if (design.noise_channels > 0) {
    // Down to the grid's own scale, where much of the error lies.
    const int64_t degrees = std::min(grid.nlat(), grid.nlon() / 2 + 1);
    noise_plan_.emplace(grid, ops::HarmonicOptions{degrees, degrees});
    noise_amplitudes_ = noise_amplitudes(design.noise_channels, degrees).to(device, at::kFloat);
    stirring_ =
        register_parameter("stirring", at::full({channels, design.noise_channels}, 0.1 / kPace));
    variability_ =
        register_buffer("variability", (usual.variance.sqrt() / scale).nan_to_num().to(at::kFloat));
  }
  network_ = add_network(*this, design, grid, channels,
                         landscape_.size(0) + (design.has_zenith ? 1 : 0) + design.noise_channels);
  if (design.has_damping) {
    damping_ = register_parameter("damping", at::zeros({channels, 1, 1}));
  }
  to(device);
}

Tensor Forecaster::forward(const Tensor& now, const Tensor& seconds) {
  const Tensor departure = (now - band_of(climate)) / scale;
  std::vector<Tensor> inputs{departure, band_of(landscape_).expand({now.size(0), -1, -1, -1})};
  if (latitudes_.defined()) {
    inputs.push_back(nn::cos_zenith_angle(seconds, domain.part_of(latitudes_, 0), longitudes_)
                         .unsqueeze(1)
                         .to(at::kFloat));
  }
  if (noise_amplitudes_.defined()) {
    inputs.push_back(noise(now.size(0), noise_amplitudes_));
  }
  Tensor change = network_(at::cat(inputs, 1));
  if (damping_.defined()) {
    change = change - kPace * damping_ * departure;
  }
  if (stirring_.defined()) {
    const Tensor amplitudes = kPace * (stirring_.unsqueeze(2) * noise_amplitudes_).sum(1);
    change = change + band_of(variability_) * noise(now.size(0), amplitudes);
  }
  return now + scale * change;
}

Tensor Forecaster::noise(int64_t count, const Tensor& amplitudes) const {
  TORCH_INTERNAL_ASSERT(noise_plan_.has_value());
  const int64_t degrees = amplitudes.size(1);
  const Tensor draws =
      at::randn({count, amplitudes.size(0), degrees, degrees, 2}, amplitudes.options());
  return band_of(ops::inverse_sht(at::view_as_complex(draws * amplitudes.view({-1, degrees, 1, 1})),
                                  *noise_plan_));
}

Rollout::Rollout(Forecaster& model, const Tensor& start, const Tensor& seconds, double step_hours,
                 int64_t at_once)
    : model_(&model),
      members_(start.size(1)),
      state_(start.flatten(0, 1)),
      is_missing_(state_.isnan()),
      seconds_(seconds.defined() ? seconds.unsqueeze(1).expand({-1, members_}).flatten() : seconds),
      step_hours_(step_hours),
      at_once_(at_once) {}

Tensor Rollout::next() {
  const Tensor now = at::where(is_missing_, model_->band_of(model_->climate), state_);
  std::vector<Tensor> parts;
  for (int64_t first = 0; first < now.size(0); first += at_once_) {
    const auto part = [&](const Tensor& all) {
      return all.defined() ? all.slice(0, first, first + at_once_) : all;
    };
    parts.push_back(model_->forward(part(now), part(seconds_)));
  }
  state_ = parts.size() == 1 ? parts.front() : at::cat(parts);
  if (seconds_.defined()) {
    seconds_ = seconds_ + 3600 * step_hours_;
  }
  return state_.unflatten(0, {-1, members_});
}

}  // namespace offgrid::examples
