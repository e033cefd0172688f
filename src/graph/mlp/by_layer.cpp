// The MLP a layer at a time: for what is not fused, and for second derivatives.
#include <ATen/ATen.h>

#include "offgrid/ops/layer_norm.h"

#include "core/precision.h"
#include "graph/mlp/call.h"

namespace offgrid::graph {
namespace {

using at::Tensor;

// The dtypes are those of libtorch's LayerNorm, which only CUDA's autocast widens.
Tensor normed(const MlpCall& call, const Tensor& z) {
  const ops::NormedMlp& mlp = call.mlp;
  const bool widens = z.is_cuda() && at::autocast::is_autocast_enabled(at::kCUDA);
  const at::ScalarType dtype = widens ? core::sum_dtype(z.scalar_type()) : z.scalar_type();
  return mlp.adds_input ? ops::layer_norm(z, mlp.norm_weight, mlp.norm_bias, mlp.eps, call.x,
                                          at::promote_types(dtype, call.x.scalar_type()))
                        : ops::layer_norm(z, mlp.norm_weight, mlp.norm_bias, mlp.eps, {}, dtype);
}

}  // namespace

Tensor run_by_layer(const MlpCall& call) {
  const ops::NormedMlp& mlp = call.mlp;
  Tensor z = at::linear(call.x, mlp.weights[0], mlp.biases[0]);
  if (call.graph.has_value()) {
    z = ops::add_edge_ends(z, call.sources.to(z.scalar_type()), call.targets.to(z.scalar_type()),
                           ops::GraphPlan(*call.graph));
  } else if (call.sources.defined()) {
    z = z.add_(call.sources);
  }
  for (size_t i = 1; i < mlp.weights.size(); ++i) {
    z = at::linear(mlp.activation == "silu" ? at::silu(z) : z.relu_(), mlp.weights[i],
                   mlp.biases[i]);
  }
  return normed(call, z);
}

}  // namespace offgrid::graph
