#include <ATen/ATen.h>

#include "parts.h"

namespace offgrid::nn {
namespace {

using at::Tensor;

constexpr std::string_view kGcn = "GCNConv";

// Degrees soon outgrow 16 bits.
at::ScalarType weight_dtype(const Tensor& x) {
  return at::promote_types(x.scalar_type(), at::kFloat);
}

}  // namespace

GCNConvImpl::GCNConvImpl(const GCNConvOptions& options_) : options(options_) {
  GCNConvImpl::reset();
}

GCNConvImpl::GCNConvImpl(int64_t in_channels, int64_t out_channels)
    : GCNConvImpl(GCNConvOptions(in_channels, out_channels)) {}

void GCNConvImpl::reset() {
  detail::check_positive(kGcn, "in_channels", options.in_channels());
  detail::check_positive(kGcn, "out_channels", options.out_channels());
  TORCH_CHECK(options.normalize() || options.add_self_loops() != true, kGcn,
              ": add_self_loops needs normalize");
  lin =
      register_module("lin", detail::glorot_linear(options.in_channels(), options.out_channels()));
  if (options.bias()) {
    bias = register_parameter("bias", torch::zeros({options.out_channels()}));
  }
  clear_cache();
}

std::pair<ops::GraphPlan, Tensor> GCNConvImpl::normalized(const Tensor& x, const ops::Edges& edges,
                                                          const Tensor& edge_weight) const {
  const int64_t nodes = x.size(-2);
  if (!options.normalize()) {
    return {edges.plan(kGcn, nodes, nodes), edge_weight};
  }
  const Tensor weight = edge_weight.defined()
                            ? edge_weight.to(weight_dtype(x))
                            : at::ones({edges.size()}, x.options().dtype(weight_dtype(x)));
  if (options.add_self_loops() == false) {
    const ops::GraphPlan plan = edges.plan(kGcn, nodes, nodes);
    return {plan, ops::normalize_edges(weight, plan, nodes)};
  }
  const auto [plan, origins] = edges.with_self_loops(kGcn, nodes, nodes);
  TORCH_CHECK(origins.device() == x.device(), kGcn, ": the edges are on ", origins.device(),
              " and x is on ", x.device(), ", but they must be on the same device");
  const Tensor looped =
      at::constant_pad_nd(weight, {0, 1}, options.improved() ? 2 : 1).index_select(0, origins);
  return {plan, ops::normalize_edges(looped, plan, nodes)};
}

ops::WeightedGraph GCNConvImpl::cached(const Tensor& x, const ops::Edges& edges,
                                       const Tensor& edge_weight) {
  TORCH_CHECK(!edge_weight.defined() || !edge_weight.requires_grad(), kGcn,
              ": a cached graph cannot give edge_weight its gradient");
  if (cache_.has_value()) {
    const int64_t nodes = cache_->graph.plan().num_sources();
    TORCH_CHECK(edges.size() == cache_->edges && x.size(-2) == nodes, kGcn,
                ": the cached graph has ", nodes, " nodes and ", cache_->edges,
                " edges, but this one has ", x.size(-2), " and ", edges.size(),
                ". Call clear_cache() between graphs, or do not set cached");
  }
  if (!cache_.has_value() || cache_->graph.plan().device() != x.device() ||
      cache_->dtype != weight_dtype(x)) {
    const auto [plan, weight] = normalized(x, edges, edge_weight);
    cache_ = Cache{{plan, weight}, weight_dtype(x), edges.size()};
  }
  return cache_->graph;
}

Tensor GCNConvImpl::forward(const Tensor& x, const ops::Edges& edges, const Tensor& edge_weight) {
  detail::check_nodes(kGcn, "x", x, options.in_channels());
  TORCH_CHECK(!edge_weight.defined() || edge_weight.sizes() == at::IntArrayRef(edges.size()), kGcn,
              ": edge_weight must have shape [", edges.size(), "], but has shape ",
              edge_weight.sizes());
  if (options.cached() && options.normalize()) {
    const ops::WeightedGraph graph = cached(x, edges, edge_weight);
    const auto sum = [&](const Tensor& rows) { return ops::gather_reduce(rows, graph); };
    return detail::aggregate_linear(x, sum, lin->weight, bias);
  }
  const auto graph = normalized(x, edges, edge_weight);
  const auto sum = [&](const Tensor& rows) {
    return ops::gather_reduce(rows, graph.first, graph.second);
  };
  return detail::aggregate_linear(x, sum, lin->weight, bias);
}

void GCNConvImpl::pretty_print(std::ostream& stream) const {
  stream << std::boolalpha << "offgrid::nn::GCNConv(" << options.in_channels() << ", "
         << options.out_channels() << ", normalize=" << options.normalize() << ")";
}

}  // namespace offgrid::nn
