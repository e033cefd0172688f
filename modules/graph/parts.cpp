#include "parts.h"

#include <algorithm>
#include <cmath>

#include <ATen/ATen.h>

#include "offgrid/ops/scatter.h"

namespace offgrid::nn::detail {

using at::Tensor;
using torch::nn::AnyValue;

namespace {

Tensor with_loop_features(const Tensor& edge_attr, const ops::SelfLoops& loops,
                          const GATConvOptions::FillValue& fill_value) {
  const int64_t new_loops = std::min(loops.plan.num_sources(), loops.plan.num_targets());
  const int64_t kept = loops.plan.num_edges() - new_loops;
  const Tensor features = edge_attr.index_select(0, loops.origins.narrow(0, 0, kept));
  if (const auto* number = std::get_if<double>(&fill_value)) {
    return at::constant_pad_nd(features, {0, 0, 0, new_loops}, *number);
  }
  const Tensor reduced =
      ops::scatter(features, loops.plan.edge_index()[1].narrow(0, 0, kept), 0, std::nullopt,
                   loops.plan.num_targets(), std::get<std::string>(fill_value));
  return at::cat({features, reduced.narrow(0, 0, new_loops)});
}

// Sets the other two members of `in`.
ops::GraphPlan plan_inputs(std::string_view layer, const LayerInputs::Given& given,
                           const LayerInputs::Channels& channels,
                           const GATConvOptions::FillValue* loop_fill, LayerInputs& in) {
  in.targets = given.x_dst.defined() ? given.x_dst : given.x;
  check_nodes(layer, "x", given.x, channels.sources);
  check_nodes(layer, "x_dst", in.targets, channels.targets);
  TORCH_CHECK(given.x.dim() == 2 && in.targets.dim() == 2, layer,
              ": features must be 2-D; join several graphs with ops::batch_graphs");
  in.features = edge_features(layer, given.edge_attr, given.edges, channels.edges);
  if (loop_fill == nullptr) {
    return given.edges.plan(layer, given.x.size(0), in.targets.size(0));
  }
  const ops::SelfLoops loops =
      given.edges.with_self_loops(layer, given.x.size(0), in.targets.size(0));
  if (in.features.defined()) {
    in.features = with_loop_features(in.features, loops, *loop_fill);
  }
  return loops.plan;
}

}  // namespace

LayerInputs::LayerInputs(std::string_view layer, const Given& given, const Channels& channels,
                         const GATConvOptions::FillValue* loop_fill)
    : plan(plan_inputs(layer, given, channels, loop_fill, *this)) {}

Tensor join_heads(const Tensor& heads, bool concat, torch::nn::Linear res, const Tensor& x_dst,
                  const Tensor& bias) {
  Tensor y = concat ? heads.flatten(1) : heads.mean(1);
  if (!res.is_empty()) {
    y = y + res(x_dst);
  }
  return bias.defined() ? add_bias(y, bias) : y;
}

Tensor edge_features(std::string_view layer, const Tensor& edge_attr, const ops::Edges& edges,
                     std::optional<int64_t> edge_dim) {
  if (!edge_attr.defined()) {
    return {};
  }
  TORCH_CHECK(edge_dim.has_value(), layer, ": edge_attr needs the option edge_dim");
  Tensor features = edge_attr.dim() == 1 ? edge_attr.unsqueeze(1) : edge_attr;
  const std::vector<int64_t> sizes{edges.size(), *edge_dim};
  TORCH_CHECK(features.sizes() == sizes, layer, ": edge_attr must have shape ",
              at::IntArrayRef(sizes), ", but has shape ", edge_attr.sizes());
  return features;
}

void check_dropout(std::string_view layer, double dropout) {
  TORCH_CHECK(dropout >= 0 && dropout <= 1, layer, ": dropout must be from 0 to 1, but is ",
              dropout);
}

void check_fill_value(std::string_view layer, const GATConvOptions::FillValue& fill_value) {
  if (const auto* reduce = std::get_if<std::string>(&fill_value)) {
    ops::check_reduce(c10::str(layer, ": fill_value"), *reduce);
  }
}

std::vector<AnyValue> graph_arguments(std::vector<AnyValue> arguments, size_t count) {
  if (const auto* list = arguments[1].try_get<Tensor>()) {
    arguments[1] = AnyValue(ops::Edges(*list));
  } else if (const auto* plan = arguments[1].try_get<ops::GraphPlan>()) {
    arguments[1] = AnyValue(ops::Edges(*plan));
  }
  while (arguments.size() < count) {
    arguments.emplace_back(Tensor());
  }
  return arguments;
}

void check_positive(std::string_view layer, std::string_view name, int64_t value) {
  TORCH_CHECK(value > 0, layer, ": ", name, " must be positive, but is ", value);
}

void check_nodes(std::string_view layer, std::string_view name, const Tensor& x, int64_t channels) {
  TORCH_CHECK(x.dim() >= 2 && x.size(-1) == channels, layer, ": ", name, " must be [nodes, ",
              channels, "], but has shape ", x.sizes());
}

Tensor glorot(at::IntArrayRef sizes) {
  const double bound = std::sqrt(6 / static_cast<double>(sizes.back() + sizes[sizes.size() - 2]));
  return torch::empty(sizes).uniform_(-bound, bound);
}

torch::nn::Linear glorot_linear(int64_t in_channels, int64_t out_channels) {
  torch::nn::Linear linear(torch::nn::LinearOptions(in_channels, out_channels).bias(false));
  linear->weight.detach().copy_(glorot(linear->weight.sizes()));
  return linear;
}

Tensor aggregate(const Tensor& x, Gather gather) {
  return x.dim() == 2 ? gather(x) : gather(x.movedim(-2, 0)).movedim(0, -2);
}

Tensor aggregate_linear(const Tensor& x, Gather gather, const Tensor& weight, const Tensor& bias) {
  if (weight.size(0) > weight.size(1)) {
    return at::linear(aggregate(x, gather), weight, bias);
  }
  const Tensor y = aggregate(at::linear(x, weight), gather);
  return bias.defined() ? y + bias.to(y.scalar_type()) : y;
}

}  // namespace offgrid::nn::detail
