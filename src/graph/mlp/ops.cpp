// The MLPs of an interaction network: their checks, and the choice of a path.
#include <cmath>

#include "core/checks.h"
#include "core/precision.h"
#include "graph/fused.h"
#include "graph/mlp/call.h"

namespace offgrid::graph {
namespace {

using at::Tensor;

// Under autocast, dtypes need only agree once they are cast.
void check_mlp_operand(const MlpCall& call, std::string_view name, const Tensor& tensor,
                       core::SizesRef sizes, std::string_view shape) {
  core::check_floating(call.op, name, tensor);
  core::check_shape(call.op, name, tensor, sizes, shape);
  core::check_same_device(call.op, name, tensor, "the input", call.x);
  TORCH_CHECK(core::autocast_dtype(tensor) == core::autocast_dtype(call.x), call.op, ": ", name,
              " is ", tensor.scalar_type(), ", but the input is ", call.x.scalar_type());
}

// Returns the width of the first layer's result.
SymInt check_mlp(const MlpCall& call) {
  const ops::NormedMlp& mlp = call.mlp;
  core::check_floating(call.op, "the input", call.x);
  core::check_shape(call.op, "the input", call.x, {-1, -1}, "[rows, channels]");
  TORCH_CHECK(!mlp.weights.empty() && mlp.weights.size() == mlp.biases.size(), call.op,
              ": there must be one or more weights and a bias for each, but there are ",
              mlp.weights.size(), " and ", mlp.biases.size());
  TORCH_CHECK(mlp.activation == "relu" || mlp.activation == "silu", call.op,
              ": activation must be relu or silu, but is '", mlp.activation, "'");
  TORCH_CHECK(mlp.eps >= 0 && std::isfinite(mlp.eps), call.op,
              ": eps must be finite and not negative, but is ", mlp.eps);
  SymInt width = call.x.sym_size(1);
  for (size_t i = 0; i < mlp.weights.size(); ++i) {
    check_mlp_operand(call, c10::str("weight ", i), mlp.weights[i], {-1, width}, "[out, in]");
    width = mlp.weights[i].sym_size(0);
    check_mlp_operand(call, c10::str("bias ", i), mlp.biases[i], {width}, "[out]");
  }
  check_mlp_operand(call, "norm_weight", mlp.norm_weight, {width}, "[out]");
  check_mlp_operand(call, "norm_bias", mlp.norm_bias, {width}, "[out]");
  TORCH_CHECK(!mlp.adds_input || core::agree(width, call.x.sym_size(1)), call.op,
              ": the input has ", call.x.sym_size(1),
              " channels, and cannot be added to a result of ", width);
  return mlp.weights[0].sym_size(0);
}

Tensor run_mlp(const MlpCall& call) {
  return can_fuse(call) ? run_fused(call) : run_by_layer(call);
}

}  // namespace
}  // namespace offgrid::graph

namespace offgrid::ops {

using at::Tensor;

Tensor normed_mlp(const Tensor& x, const NormedMlp& mlp, const std::optional<Tensor>& addend) {
  const graph::MlpCall call{
      .op = "normed_mlp", .x = x, .mlp = mlp, .sources = addend.value_or(Tensor())};
  const SymInt width = graph::check_mlp(call);
  if (call.sources.defined()) {
    graph::check_mlp_operand(call, "addend", call.sources, {x.sym_size(0), width},
                             "like the first layer's result");
  }
  return graph::run_mlp(call);
}

Tensor edge_mlp(const Tensor& edge_attr, const Tensor& x_src, const Tensor& x_dst,
                const Edges& edges, const NormedMlp& mlp) {
  graph::MlpCall call{
      .op = "edge_mlp", .x = edge_attr, .mlp = mlp, .sources = x_src, .targets = x_dst};
  const SymInt width = graph::check_mlp(call);
  graph::check_mlp_operand(call, "x_src", x_src, {-1, width}, "[M, out]");
  graph::check_mlp_operand(call, "x_dst", x_dst, {-1, width}, "[N, out]");
  call.graph = edges.plan(call.op, x_src.sym_size(0), x_dst.sym_size(0)).adjacency();
  core::check_shape(call.op, "edge_attr", edge_attr, {call.graph->edges(), -1}, "[E, in]");
  if (!call.graph->spare_length.has_value()) {
    return graph::run_mlp(call);
  }
  // Their features are often NaN, which would reach the weights' gradients.
  const Tensor is_spare = graph::is_spare(*call.graph).unsqueeze(1);
  call.x = segment::zero_where(is_spare, edge_attr);
  return segment::zero_where(is_spare, graph::run_mlp(call));
}

}  // namespace offgrid::ops
