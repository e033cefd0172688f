// A network, with all that takes it from fields in their own units to those one step later.
#pragma once

#include <cstdint>
#include <optional>

#include "offgrid/ops/harmonics.h"
#include "offgrid/train/domain.h"

#include "train_sphere/networks.h"
#include "train_sphere/survey.h"

namespace offgrid::examples {

class Forecaster : public torch::nn::Module, public train::Splittable {
 public:
  // `longitudes` are in degrees, and needed only for the zenith angle.
  Forecaster(const Design& design, const ops::SphereGrid& grid, const at::Tensor& longitudes,
             const Climate& usual, at::Device device);

  // [B, channels, nlat, nlon] without NaN -> the same. `seconds` [B] are their dates, since 1970.
  // It draws any noise from libtorch's generator.
  at::Tensor forward(const at::Tensor& now, const at::Tensor& seconds);

  // From then on, it takes and returns a band of latitudes.
  void split(const train::Domain& members) override { domain = members; }
  [[nodiscard]] at::Tensor band_of(const at::Tensor& fields) const {
    return domain.part_of(fields, -2);
  }

  train::Domain domain;
  at::Tensor climate;  // [channels, nlat, nlon]
  at::Tensor scale;    // [channels, 1, 1]: the usual departure from the climate

 private:
  // [count, channels, nlat, nlon], from `amplitudes` [channels, L].
  [[nodiscard]] at::Tensor noise(int64_t count, const at::Tensor& amplitudes) const;

  Network network_;
  at::Tensor landscape_;  // what tells places apart: latitude, and the shape of the climate
  // The rest are undefined if the design has no use for them. The networks smooth, so they can
  // neither take the finest features away nor make them up. Two terms beside them do that.
  at::Tensor damping_;      // [channels, 1, 1]: how much of a departure fades in a step
  at::Tensor stirring_;     // [channels, noise channels]: the spectrum of noise that is added
  at::Tensor variability_;  // [channels, nlat, nlon]: where it is added
  at::Tensor latitudes_;
  at::Tensor longitudes_;
  at::Tensor noise_amplitudes_;
  std::optional<ops::HarmonicPlan> noise_plan_;
};

// Feeds a model its own forecasts. A cell that is NaN at the start has the climate's value
// throughout.
class Rollout {
 public:
  // `start` is [B, members, channels, nlat, nlon], and `seconds` is [B] or undefined. The model
  // takes `at_once` of the B x members states in a call.
  Rollout(Forecaster& model, const at::Tensor& start, const at::Tensor& seconds, double step_hours,
          int64_t at_once);

  // Shaped as `start`.
  at::Tensor next();

 private:
  Forecaster* model_;
  int64_t members_;
  at::Tensor state_;
  at::Tensor is_missing_;
  at::Tensor seconds_;
  double step_hours_;
  int64_t at_once_;
};

}  // namespace offgrid::examples
