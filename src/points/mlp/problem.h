// A shared MLP over gathered rows, as both the fused and the composed path take it.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "offgrid/ops/point_mlp.h"

#include "core/sizes.h"
#include "points/mlp/kernels.h"

namespace offgrid::points::mlp {

using Statistics = ops::MlpLayer::Statistics;

// A traced model keeps the widths of its layers.
inline int out_channels(const ops::MlpLayer& layer) {
  return static_cast<int>(core::fixed_size(layer.weight, 0));
}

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
  // The result of a batch is [clouds, out, cloud_rows], and that of a stack [groups or rows, out].
  bool is_stack = true;
  SymInt clouds = 0;
  SymInt cloud_rows = 0;
  bool allows_tf32 = false;

  [[nodiscard]] int64_t out() const { return out_channels(layers.back()); }
  [[nodiscard]] SymInt rows() const {
    return pool == Pool::kNone ? source.sym_size(0) : source.sym_numel();
  }

  // A view of a result with the channels last, and back.
  [[nodiscard]] at::Tensor channels_last(const at::Tensor& result) const {
    return is_stack ? result : result.transpose(1, 2);
  }
  [[nodiscard]] at::Tensor as_result(const at::Tensor& rows) const {
    return is_stack ? rows : rows.unflatten_symint(0, {clouds, cloud_rows}).transpose(1, 2);
  }

  // The tensors that may have gradients, in a fixed order.
  std::vector<at::Tensor*> operands() {
    std::vector<at::Tensor*> tensors{&direct, &origins, &table, &addend};
    for (ops::MlpLayer& layer : layers) {
      tensors.insert(tensors.end(), {&layer.weight, &layer.gamma, &layer.beta});
    }
    return tensors;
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

at::Tensor activated(const at::Tensor& y, const ops::MlpLayer& layer);

// For kernels that bypass the dispatcher: activation checkpointing must not repeat their updates.
void announce_updates(ops::MlpLayers layers);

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

// The same with no autograd node of ours, for a backward pass that is being recorded.
at::Tensor run_plain_layers(std::string_view op, const at::Tensor& x, ops::MlpLayers layers,
                            Pool pool);

at::Tensor run_composed(const Problem& problem,
                        decltype(&run_dense_layers) run_layers = run_dense_layers);

// Needs only the source, the layers and the pool. `points` counts what the source may name.
bool can_fuse(const Problem& problem, const SymInt& points);

// The table and the addend must be padded.
at::Tensor run_fused(const Problem& problem);

}  // namespace offgrid::points::mlp
