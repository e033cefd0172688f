// Keeps float16 gradients from underflowing. bfloat16 needs none of this.
#pragma once

#include <cstdint>
#include <map>

#include <torch/optim/optimizer.h>

namespace offgrid::train {

/// How a LossScaler looks for the largest scale that does not overflow.
struct LossScalerOptions {
  double initial_scale = 65536;  ///< too large a one costs only a few skipped steps
  double growth = 2;             ///< the scale's factor after `growth_interval` good steps in a row
  double backoff = 0.5;          ///< its factor after a step that overflowed
  int64_t growth_interval = 2000;  ///< in steps
};

///     scaler.scale(loss).backward();
///     scaler.step(optimizer);
///
/// Several optimisers with different parameters may share a scaler, and a backward pass.
class LossScaler {
 public:
  /// `device` holds the loss and all gradients.
  explicit LossScaler(at::Device device, const LossScalerOptions& options = {});

  /// The scale stays on the device, so a captured step follows its changes.
  [[nodiscard]] at::Tensor scale(const at::Tensor& loss) const;

  /// Divides the gradients by the scale. Call it only to see or clip them before `step`.
  void unscale(torch::optim::Optimizer& optimizer);

  /// Unscales if that is still to do, steps unless a gradient is inf or NaN, and adjusts the scale.
  /// Returns whether it stepped, for which it waits for the device. Throws once so many steps have
  /// overflowed that the scale is below 2^-64.
  bool step(torch::optim::Optimizer& optimizer);

  /// @{
  /// The state, as 0-D tensors that change in place.
  [[nodiscard]] const at::Tensor& current_scale() const { return scale_; }
  [[nodiscard]] const at::Tensor& good_steps() const { return good_steps_; }
  /// @}

 private:
  LossScalerOptions options_;
  at::Tensor scale_;
  at::Tensor good_steps_;
  mutable at::Tensor applied_;  // to the last loss; one optimiser's step may change `scale_`
  std::map<const torch::optim::Optimizer*, at::Tensor> overflowed_;  // from unscale to step
};

}  // namespace offgrid::train
