// torch::nn's BatchNorm modules as the state of a fused layer.
#pragma once

#include <optional>

#include "offgrid/ops/point_mlp.h"

namespace offgrid::nn {

// Gives `layer` the state of a torch::nn::BatchNorm. Call count_batch once it has run.
template <class Norm>
void use_norm(ops::MlpLayer& layer, const Norm& norm, const ops::ProcessSum& process_sum) {
  using Statistics = ops::MlpLayer::Statistics;
  layer.gamma = norm.weight;
  layer.beta = norm.bias;
  layer.statistics = norm.is_training() || !norm.running_mean.defined() ? Statistics::kBatch
                                                                        : Statistics::kRunning;
  layer.running_mean = norm.running_mean;
  layer.running_var = norm.running_var;
  layer.eps = norm.options.eps();
  // One process may evaluate alone, even if the layer has no running statistics.
  if (norm.is_training()) {
    layer.process_sum = process_sum;
  }
  if (const at::Tensor& count = norm.num_batches_tracked; norm.is_training() && count.defined()) {
    const std::optional<double> momentum = norm.options.momentum();
    layer.momentum = momentum.has_value() ? *momentum : 1 / (count.item<double>() + 1);
    if (count.scalar_type() == at::kLong) {
      layer.num_batches_tracked = count;
    }
  }
}

// The ops count only in int64, but Module::to(dtype) converts integer buffers too.
template <class Norm>
void count_batch(const Norm& norm) {
  const at::Tensor& count = norm.num_batches_tracked;
  if (norm.is_training() && count.defined() && count.scalar_type() != at::kLong) {
    count.add_(1);
  }
}

}  // namespace offgrid::nn
