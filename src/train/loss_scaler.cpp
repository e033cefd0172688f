#include "offgrid/train/loss_scaler.h"

#include <map>
#include <utility>
#include <vector>

#include <ATen/ATen.h>

#include "train/real_view.h"
#include "train/tied.h"

namespace offgrid::train {

using at::Tensor;

LossScaler::LossScaler(at::Device device, const LossScalerOptions& options)
    : options_(options),
      scale_(at::full({}, options.initial_scale, at::device(device).dtype(at::kFloat))),
      good_steps_(at::zeros({}, at::device(device).dtype(at::kInt))) {
  TORCH_CHECK(options.initial_scale > 0 && options.growth >= 1 && options.backoff > 0 &&
                  options.backoff < 1 && options.growth_interval > 0,
              "LossScaler: initial_scale and growth_interval must be positive, growth at least 1, "
              "and backoff between 0 and 1");
}

Tensor LossScaler::scale(const Tensor& loss) const {
  applied_ = applied_.defined() ? applied_.copy_(scale_) : scale_.clone();
  return loss.to(at::promote_types(loss.scalar_type(), at::kFloat)) * scale_;
}

void LossScaler::unscale(torch::optim::Optimizer& optimizer) {
  TORCH_CHECK(!overflowed_.contains(&optimizer),
              "LossScaler: unscale was already called for this step");
  std::map<at::ScalarType, std::vector<Tensor>> gradients;
  for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const Tensor& parameter : group.params()) {
      if (const Tensor& gradient = parameter.grad(); gradient.defined()) {
        TORCH_CHECK(gradient.scalar_type() != at::kHalf,
                    "LossScaler: float16 parameters would lose their gradients again; keep them in "
                    "float32, and use an AutocastGuard");
        gradients[gradient.scalar_type()].push_back(gradient);
      }
    }
  }
  const at::NoGradGuard no_gradient;
  Tensor overflowed = at::zeros_like(scale_);
  const Tensor inverse = (applied_.defined() ? applied_ : scale_).reciprocal();
  for (auto& [dtype, list] : gradients) {
    at::_amp_foreach_non_finite_check_and_unscale_(real_views(without_repeats(std::move(list))),
                                                   overflowed, inverse);
  }
  overflowed_.emplace(&optimizer, overflowed);
}

bool LossScaler::step(torch::optim::Optimizer& optimizer) {
  if (!overflowed_.contains(&optimizer)) {
    unscale(optimizer);
  }
  const Tensor overflowed = overflowed_.extract(&optimizer).mapped();
  at::_amp_update_scale_(scale_, good_steps_, overflowed, options_.growth, options_.backoff,
                         options_.growth_interval);
  const bool is_finite = overflowed.item<float>() == 0;
  if (is_finite) {
    optimizer.step();
  }
  // Further down, the inverse would be infinite, and turn gradients to NaN after they are checked.
  TORCH_CHECK(
      is_finite || scale_.item<float>() >= 0x1p-64,
      "LossScaler: the gradients are inf or NaN at any scale, so the loss itself is not finite");
  return is_finite;
}

}  // namespace offgrid::train
