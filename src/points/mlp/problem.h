// A shared MLP over gathered rows, as both the fused and the composed path take it.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "offgrid/ops/point_mlp.h"

#include "points/mlp/kernels.h"

namespace offgrid::points::mlp {

using Statistics = ops::MlpLayer::Statistics;

// Rows in kernels.h says how the tensors make the first pre-activation; any but `source` may be
// undefined. They and the layers' tensors share one dtype, float32 or float64.
struct Problem {
  std::string_view op;
  at::Tensor source;  // int32 rows: [groups, slots], or [rows, 3] without pooling
  at::Tensor neighbour_weight;
  at::Tensor direct;
  at::Tensor origins;
  at::Tensor table;  // these two may have padded channels
  at::Tensor addend;
  // The first weight has only the columns for `direct`.
  std::vector<ops::MlpLayer> layers;
  Pool pool = Pool::kNone;
  int64_t clouds =
      -1;  // the result is [clouds, out, groups or rows], or [groups or rows, out] if -1
  int64_t cloud_rows = 0;
  bool allows_tf32 = false;

  [[nodiscard]] int64_t out() const { return layers.back().weight.size(0); }

  // A view of a result with the channels last, and back.
  [[nodiscard]] at::Tensor channels_last(const at::Tensor& result) const {
    return clouds < 0 ? result : result.transpose(1, 2);
  }
  [[nodiscard]] at::Tensor as_result(const at::Tensor& rows) const {
    return clouds < 0 ? rows : rows.unflatten(0, {clouds, cloud_rows}).transpose(1, 2);
  }
};

inline bool wants_gradient(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad();
}

inline at::Tensor cast(const at::Tensor& tensor, at::ScalarType dtype) {
  return tensor.defined() && tensor.scalar_type() != dtype ? tensor.to(dtype) : tensor;
}

// Points into the layer's tensors, which must be dense if a kernel is to run.
Layer describe_layer(const ops::MlpLayer& layer);

// What a backward pass may keep: statistics that the layer updates will have changed.
ops::MlpLayer without_updates(ops::MlpLayer layer);

// For a backward pass that is being recorded: the gradients of compute(), which reads `operands`.
std::vector<at::Tensor> differentiate_again(const std::vector<at::Tensor*>& operands,
                                            c10::function_ref<at::Tensor()> compute,
                                            const at::Tensor& gradient);

// The operands that want gradients, which are what an autograd node takes before its one other
// argument. And from the gradients of all operands, what that node returns.
std::vector<at::Tensor> node_arguments(std::string_view op,
                                       const std::vector<at::Tensor*>& operands);
std::vector<at::Tensor> node_results(const std::vector<at::Tensor*>& operands,
                                     const std::vector<at::Tensor>& gradients);

// On [.., in], pooling the axis before the last. Without a first weight, `x` is the first
// pre-activations.
at::Tensor run_dense_layers(std::string_view op, const at::Tensor& x, ops::MlpLayers layers,
                            Pool pool);

at::Tensor run_composed(const Problem& problem);

// Needs only the source, the layers and the pool. `points` counts what the source may name.
bool can_fuse(const Problem& problem, int64_t points);

// The table and the addend must be padded.
at::Tensor run_fused(const Problem& problem);

}  // namespace offgrid::points::mlp
