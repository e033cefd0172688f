// The public graph ops: their checks and schemas.
#include <cmath>

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/accumulate.h>

#include "offgrid/ops/graph.h"

#include "core/checks.h"
#include "core/op.h"
#include "core/precision.h"
#include "graph/kernels.h"
#include "graph/primitives.h"
#include "segment/primitives.h"

namespace offgrid::ops {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// In the dtype of x's sums; undefined if there is none.
Tensor per_head(std::string_view op, std::string_view name, const OptionalTensor& tensor,
                at::IntArrayRef sizes, std::string_view shape, const Tensor& x) {
  if (!tensor.has_value() || !tensor->defined()) {
    return {};
  }
  core::check_floating(op, name, *tensor);
  core::check_shape(op, name, *tensor, sizes, shape);
  core::check_same_device(op, name, *tensor, "x", x);
  return tensor->to(core::sum_dtype(x.scalar_type()));
}

// `x` as the primitives take it, with its plan and the result's sizes.
struct Gathering {
  Gathering(std::string_view op, const Tensor& x, const Edges& edges, const Tensor& weight,
            std::optional<int64_t> num_targets)
      : plan(edges.plan(op, checked_rows(op, x), num_targets)),
        has_heads(x.dim() > 1 && weight.dim() == 2),
        rows(x.reshape({x.size(0), has_heads ? x.size(1) : 1,
                        c10::multiply_integers(x.sizes().slice(has_heads ? 2 : 1))})),
        sizes(x.sizes()) {
    sizes[0] = plan.num_targets();
  }

  static int64_t checked_rows(std::string_view op, const Tensor& x) {
    core::check_floating(op, "x", x);
    TORCH_CHECK(x.dim() > 0, op, ": x must be [M, ..], but has no axes");
    return x.size(0);
  }

  // [E, H], or undefined.
  [[nodiscard]] Tensor weights(std::string_view op, const Tensor& weight) const {
    const Tensor wide =
        per_head(op, "weight", weight,
                 at::IntArrayRef({plan.num_edges(), rows.size(1)}).slice(0, has_heads ? 2 : 1),
                 "[E], or [E, H] for an x of [M, H, ..]", rows);
    return wide.defined() && !has_heads ? wide.unsqueeze(1) : wide;
  }

  GraphPlan plan;
  bool has_heads;
  Tensor rows;
  at::DimVector sizes;
};

// The winners are undefined for a sum or a mean.
std::tuple<Tensor, Tensor> gather(std::string_view op, const Tensor& x, const Edges& edges,
                                  const OptionalTensor& weight, std::string_view reduce,
                                  std::optional<int64_t> num_targets) {
  const Gathering gathering(op, x, edges, weight.value_or(Tensor()), num_targets);
  const Tensor weights = gathering.weights(op, weight.value_or(Tensor()));
  const auto& [plan, has_heads, rows, sizes] = gathering;
  if (reduce == "min" || reduce == "max") {
    const auto [values, winners] =
        graph::gather_extreme(op, rows, weights, plan.adjacency(), reduce == "min");
    return {values.view(sizes), winners.view(sizes)};
  }
  TORCH_CHECK(reduce == "sum" || reduce == "add" || reduce == "mean", op,
              ": reduce must be sum, mean, min or max, but is '", reduce, "'");
  return {graph::spmm(op, rows, weights, plan.adjacency(), reduce == "mean").view(sizes), {}};
}

std::tuple<Tensor, Tensor> with_arg(const std::tuple<Tensor, Tensor>& found) {
  return {std::get<0>(found), std::get<1>(found).to(at::kLong, false, /*copy=*/true)};
}

// A schema cannot say Edges, so a call by name passes the list.
template <auto kOp>
struct ByName;

template <class Result, class... Rest, Result (*kOp)(const Tensor&, const Edges&, Rest...)>
struct ByName<kOp> {
  static Result call(const Tensor& first, const Tensor& edge_index, Rest... rest) {
    return kOp(first, edge_index, rest...);
  }
};

constexpr Tensor (*kGatherReduce)(const Tensor&, const Edges&, const OptionalTensor&,
                                  std::string_view, std::optional<int64_t>) = gather_reduce;

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define_composite(library,
                         "gather_reduce(Tensor x, Tensor edge_index, Tensor? weight=None, "
                         "str reduce=\"sum\", int? num_targets=None) -> Tensor",
                         ByName<kGatherReduce>::call);
  core::define_composite(library,
                         "gather_min(Tensor x, Tensor edge_index, Tensor? weight=None, "
                         "int? num_targets=None) -> (Tensor, Tensor)",
                         ByName<gather_min>::call);
  core::define_composite(library,
                         "gather_max(Tensor x, Tensor edge_index, Tensor? weight=None, "
                         "int? num_targets=None) -> (Tensor, Tensor)",
                         ByName<gather_max>::call);
  core::define_composite(
      library,
      "gather_attention(Tensor x, Tensor edge_index, Tensor source_score, Tensor target_score, "
      "Tensor? edge_score=None, Tensor? factor=None, float negative_slope=0.2) -> Tensor",
      ByName<gather_attention>::call);
  core::define_composite(
      library, "normalize_edges(Tensor weight, Tensor edge_index, int num_nodes) -> Tensor",
      ByName<normalize_edges>::call);
}

}  // namespace

Tensor gather_reduce(const Tensor& x, const Edges& edges, const OptionalTensor& weight,
                     std::string_view reduce, std::optional<int64_t> num_targets) {
  return std::get<0>(gather("gather_reduce", x, edges, weight, reduce, num_targets));
}

WeightedGraph::WeightedGraph(GraphPlan plan, const Tensor& weight) : plan_(std::move(plan)) {
  constexpr std::string_view kOp = "WeightedGraph";
  core::check_floating(kOp, "weight", weight);
  core::check_shape(kOp, "weight", weight,
                    at::IntArrayRef({plan_.num_edges(), -1}).slice(0, weight.dim() == 2 ? 2 : 1),
                    "[E] or [E, H]");
  TORCH_CHECK(!weight.requires_grad(), kOp,
              ": weight would get no gradient; detach it, or pass it to gather_reduce");
  const c10::InferenceMode normal_tensors(false);  // which a later backward pass can save
  const graph::Adjacency adjacency =
      graph::Adjacency::unpack(kOp, plan_.adjacency().pack(), weight);
  const auto sorted = [&](const Tensor& order) {
    const Tensor wide = weight.to(core::sum_dtype(weight.scalar_type()));
    return order.defined() ? wide.index_select(0, order) : wide.clone(at::MemoryFormat::Contiguous);
  };
  by_target_ = sorted(adjacency.by_target.edges.order);
  by_source_ = sorted(adjacency.by_source.edges.order);
}

Tensor gather_reduce(const Tensor& x, const WeightedGraph& graph) {
  constexpr std::string_view kOp = "gather_reduce";
  const Gathering gathering(kOp, x, graph.plan_, graph.by_target_, std::nullopt);
  return graph::gather_sorted_sum(kOp, gathering.rows, gathering.weights(kOp, graph.by_target_),
                                  gathering.weights(kOp, graph.by_source_), graph.plan_.adjacency())
      .view(gathering.sizes);
}

std::tuple<Tensor, Tensor> gather_min(const Tensor& x, const Edges& edges,
                                      const OptionalTensor& weight,
                                      std::optional<int64_t> num_targets) {
  return with_arg(gather("gather_min", x, edges, weight, "min", num_targets));
}

std::tuple<Tensor, Tensor> gather_max(const Tensor& x, const Edges& edges,
                                      const OptionalTensor& weight,
                                      std::optional<int64_t> num_targets) {
  return with_arg(gather("gather_max", x, edges, weight, "max", num_targets));
}

Tensor gather_attention(const Tensor& x, const Edges& edges, const Tensor& source_score,
                        const Tensor& target_score, const OptionalTensor& edge_score,
                        const OptionalTensor& factor, double negative_slope) {
  constexpr std::string_view kOp = "gather_attention";
  core::check_floating(kOp, "x", x);
  core::check_shape(kOp, "x", x, {-1, -1, -1}, "[M, H, C]");
  core::check_strided(kOp, "source_score", source_score);
  core::check_strided(kOp, "target_score", target_score);
  TORCH_CHECK(std::isfinite(negative_slope), kOp, ": negative_slope must be finite, but is ",
              negative_slope);
  const int64_t heads = x.size(1);
  const Tensor targets = per_head(kOp, "target_score", target_score, {-1, heads}, "[N, H]", x);
  const GraphPlan plan = edges.plan(kOp, x.size(0), targets.size(0));
  const Tensor factors = per_head(kOp, "factor", factor, {plan.num_edges(), heads}, "[E, H]", x);
  return graph::attend(
      kOp, x,
      {.source = per_head(kOp, "source_score", source_score, {x.size(0), heads}, "[M, H]", x),
       .target = targets,
       .edge = per_head(kOp, "edge_score", edge_score, {plan.num_edges(), heads}, "[E, H]", x),
       .factor = factors.defined() ? factors.detach() : factors,
       .negative_slope = negative_slope},
      plan.adjacency());
}

Tensor normalize_edges(const Tensor& weight, const Edges& edges, int64_t num_nodes) {
  constexpr std::string_view kOp = "normalize_edges";
  core::check_floating(kOp, "weight", weight);
  const GraphPlan plan = edges.plan(kOp, num_nodes, num_nodes);
  const graph::Adjacency adjacency = graph::Adjacency::unpack(kOp, plan.adjacency().pack(), weight);
  const Tensor wide = per_head(kOp, "weight", weight, {plan.num_edges()}, "[E]", weight);
  const Tensor degrees = segment::reduce(wide, adjacency.by_target.edges).values;
  core::Launch(kOp, weight.device())(graph::DegreeParams{.is_double = degrees.element_size() == 8,
                                                         .nodes = num_nodes,
                                                         .degrees = core::input_data(degrees)});
  // The root never sees a 0, whose gradient would be NaN.
  const Tensor is_zero = degrees == 0;
  const Tensor scales = segment::zero_where(is_zero, (degrees + is_zero).rsqrt());
  return (wide * segment::gather(scales, adjacency.by_source.edges) *
          segment::gather(scales, adjacency.by_target.edges))
      .to(weight.scalar_type());
}

}  // namespace offgrid::ops
