// What the fused and the dense autograd nodes share.
#include <torch/csrc/autograd/autograd.h>

#include "core/launch.h"
#include "points/mlp/problem.h"

namespace offgrid::points::mlp {

using at::Tensor;
using Statistics = ops::MlpLayer::Statistics;

Layer describe_layer(const ops::MlpLayer& layer) {
  const bool has_weight = layer.weight.defined();
  const bool normalises = layer.statistics != Statistics::kNone;
  return {.in = has_weight ? static_cast<int>(layer.weight.size(1)) : 0,
          .out = has_weight ? static_cast<int>(layer.weight.size(0)) : 0,
          .uses_batch = layer.statistics == Statistics::kBatch,
          .eps = normalises ? layer.eps : 0,
          .momentum = layer.momentum,
          .weight = core::input_data(layer.weight),
          .gamma = core::input_data(layer.gamma),
          .beta = core::input_data(layer.beta),
          .mean = normalises ? core::output_data(layer.running_mean) : nullptr,
          .variance = normalises ? core::output_data(layer.running_var) : nullptr};
}

ops::MlpLayer without_updates(ops::MlpLayer layer) {
  if (layer.statistics != Statistics::kRunning) {
    layer.running_mean = layer.running_var = Tensor();
  }
  return layer;
}

std::vector<Tensor> differentiate_again(const std::vector<Tensor*>& operands,
                                        c10::function_ref<Tensor()> compute,
                                        const Tensor& gradient) {
  std::vector<Tensor> leaves;
  for (Tensor* operand : operands) {
    // An alias keeps out the paths by which one operand depends on another.
    if (wants_gradient(*operand)) {
      leaves.push_back(*operand = operand->alias());
    }
  }
  const std::vector<Tensor> gradients =
      torch::autograd::grad({compute()}, leaves, {gradient}, /*retain_graph=*/true,
                            /*create_graph=*/true, /*allow_unused=*/true);
  std::vector<Tensor> results;
  results.reserve(operands.size());
  auto next = gradients.begin();
  for (const Tensor* operand : operands) {
    results.push_back(wants_gradient(*operand) ? *next++ : Tensor());
  }
  return results;
}

}  // namespace offgrid::points::mlp
