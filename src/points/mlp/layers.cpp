// What the fused and the dense autograd nodes share.
#include <algorithm>

#include <ATen/ops/leaky_relu.h>
#include <ATen/record_function.h>

#include "core/launch.h"
#include "core/unfused.h"
#include "points/mlp/problem.h"

namespace offgrid::points::mlp {

using at::Tensor;

Layer describe_layer(const ops::MlpLayer& layer) {
  const bool has_weight = layer.weight.defined();
  const bool normalises = layer.statistics != Statistics::kNone;
  return {.in = has_weight ? static_cast<int>(layer.weight.size(1)) : 0,
          .out = has_weight ? static_cast<int>(layer.weight.size(0)) : 0,
          .uses_batch = layer.statistics == Statistics::kBatch,
          .eps = normalises ? layer.eps : 0,
          .momentum = layer.momentum,
          .leak = layer.activation.negative_slope,
          .weight = core::input_data(layer.weight),
          .gamma = core::input_data(layer.gamma),
          .beta = core::input_data(layer.beta),
          .mean = normalises ? core::output_data(layer.running_mean) : nullptr,
          .variance = normalises ? core::output_data(layer.running_var) : nullptr,
          .batches = core::output_as<int64_t>(layer.num_batches_tracked)};
}

Tensor activated(const Tensor& y, const ops::MlpLayer& layer) {
  const double slope = layer.activation.negative_slope;
  if (slope == 0 || slope == 1) {
    return slope == 0 ? y.relu() : y;
  }
  return at::leaky_relu(y, slope);
}

void announce_updates(ops::MlpLayers layers) {
  for (const ops::MlpLayer& layer : layers) {
    RECORD_FUNCTION("offgrid::writes",
                    (std::vector<c10::IValue>{layer.running_mean, layer.running_var,
                                              layer.num_batches_tracked}));
  }
}

ops::MlpLayer without_updates(ops::MlpLayer layer) {
  if (layer.statistics != Statistics::kRunning) {
    layer.running_mean = layer.running_var = Tensor();
  }
  layer.num_batches_tracked = Tensor();
  return layer;
}

std::vector<Tensor> differentiate_again(const std::vector<Tensor*>& operands,
                                        c10::function_ref<Tensor()> compute,
                                        const Tensor& gradient) {
  std::vector<Tensor> inputs(operands.size());
  std::ranges::transform(operands, inputs.begin(), [](const Tensor* operand) { return *operand; });
  return core::unfused_gradients(inputs, gradient, [&](const std::vector<Tensor>& aliases) {
    for (size_t i = 0; i < operands.size(); ++i) {
      *operands[i] = aliases[i];
    }
    return compute();
  });
}

std::vector<Tensor> node_arguments(std::string_view op, const std::vector<Tensor*>& operands) {
  std::vector<Tensor> wanting;
  for (const Tensor* operand : operands) {
    TORCH_CHECK(!operand->defined() || !operand->_fw_grad(0).defined(), op,
                ": forward-mode derivatives are not offered");
    if (wants_gradient(*operand)) {
      wanting.push_back(*operand);
    }
  }
  return wanting;
}

std::vector<Tensor> node_results(const std::vector<Tensor*>& operands,
                                 const std::vector<Tensor>& gradients) {
  std::vector<Tensor> results;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (wants_gradient(*operands[i])) {
      results.push_back(gradients[i]);
    }
  }
  results.emplace_back();
  return results;
}

}  // namespace offgrid::points::mlp
