#include "offgrid/train/fused_adam.h"

#include <map>
#include <tuple>
#include <vector>

#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>

namespace offgrid::train {
namespace {

using at::Tensor;

// Parameters that one call can update.
struct Batch {
  std::vector<Tensor> parameters;
  std::vector<Tensor> gradients;
  std::vector<Tensor> means;
  std::vector<Tensor> squares;
  std::vector<Tensor> highest_squares;
};

template <class State>
State& state_of(torch::optim::Optimizer& optimizer, const Tensor& parameter, bool amsgrad) {
  auto& slot = optimizer.state()[parameter.unsafeGetTensorImpl()];
  if (slot == nullptr) {
    auto fresh = std::make_unique<State>();
    fresh->exp_avg(at::zeros_like(parameter)).exp_avg_sq(at::zeros_like(parameter));
    if (amsgrad) {
      fresh->max_exp_avg_sq(at::zeros_like(parameter));
    }
    slot = std::move(fresh);
  }
  return static_cast<State&>(*slot);
}

template <class Options, class State, class Kernel>
Tensor fused_step(torch::optim::Optimizer& optimizer,
                  const torch::optim::Optimizer::LossClosure& closure, const Kernel& kernel) {
  Tensor loss;
  if (closure != nullptr) {
    const at::AutoGradMode with_gradient(true);
    loss = closure();
  }
  const at::NoGradGuard no_gradient;
  for (torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    const auto& options = static_cast<const Options&>(group.options());
    std::map<std::tuple<int64_t, at::ScalarType, at::DeviceType, at::DeviceIndex>, Batch> batches;
    for (const Tensor& parameter : group.params()) {
      const Tensor& gradient = parameter.grad();
      if (!gradient.defined()) {
        continue;
      }
      auto& state = state_of<State>(optimizer, parameter, options.amsgrad());
      const int64_t step = ++state.step();
      Batch& batch = batches[{step, parameter.scalar_type(), parameter.device().type(),
                              parameter.device().index()}];
      batch.parameters.push_back(parameter);
      batch.gradients.push_back(gradient.strides() == parameter.strides()
                                    ? gradient
                                    : at::empty_like(parameter).copy_(gradient));
      batch.means.push_back(state.exp_avg());
      batch.squares.push_back(state.exp_avg_sq());
      if (options.amsgrad()) {
        batch.highest_squares.push_back(state.max_exp_avg_sq());
      }
    }
    for (const auto& [key, batch] : batches) {
      const std::vector<Tensor> steps(
          batch.parameters.size(),
          at::full({}, std::get<0>(key), batch.parameters[0].options().dtype(at::kFloat)));
      kernel(batch.parameters, batch.gradients, batch.means, batch.squares, batch.highest_squares,
             steps, options.lr(), std::get<0>(options.betas()), std::get<1>(options.betas()),
             options.weight_decay(), options.eps(), options.amsgrad(), /*maximize=*/false);
    }
  }
  return loss;
}

}  // namespace

Tensor FusedAdam::step(LossClosure closure) {
  return fused_step<torch::optim::AdamOptions, torch::optim::AdamParamState>(
      *this, closure, [](const auto&... arguments) { at::_fused_adam_(arguments...); });
}

Tensor FusedAdamW::step(LossClosure closure) {
  return fused_step<torch::optim::AdamWOptions, torch::optim::AdamWParamState>(
      *this, closure, [](const auto&... arguments) { at::_fused_adamw_(arguments...); });
}

}  // namespace offgrid::train
