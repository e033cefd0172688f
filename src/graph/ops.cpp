// The public graph ops: their checks and schemas.
#include <cmath>
#include <string>
#include <vector>

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/accumulate.h>

#include "offgrid/ops/graph.h"

#include "core/checks.h"
#include "core/op.h"
#include "core/precision.h"
#include "graph/arguments.h"
#include "graph/by_name.h"
#include "graph/primitives.h"
#include "segment/primitives.h"

namespace offgrid::ops {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// In the dtype of x's sums; undefined if there is none.
Tensor per_head(std::string_view op, std::string_view name, const OptionalTensor& tensor,
                core::SizesRef sizes, std::string_view shape, const Tensor& x) {
  return tensor.has_value() && tensor->defined()
             ? graph::in_sum_dtype(op, name, *tensor, sizes, shape, x)
             : Tensor();
}

// [E], or [E, H] for an x of [M, H, ..]; undefined if there are none.
Tensor edge_weights(std::string_view op, const Tensor& weight, const Tensor& x,
                    const GraphPlan& plan) {
  const bool has_heads = x.dim() > 1 && weight.dim() == 2;
  return per_head(op, "weight", weight,
                  core::SizesRef({plan.adjacency().edges(), x.sym_size(has_heads ? 1 : 0)})
                      .slice(0, has_heads ? 2 : 1),
                  "[E], or [E, H] for an x of [M, H, ..]", x);
}

// `x` as the primitives take it, with its plan and the result's sizes.
struct Gathering {
  Gathering(std::string_view op, const Tensor& x, const Edges& edges, const Tensor& weight,
            const core::OptionalSize& num_targets)
      : plan(edges.plan(op, checked_rows(op, x), num_targets)),
        has_heads(x.dim() > 1 && weight.dim() == 2),
        rows(x.reshape_symint({x.sym_size(0), has_heads ? x.sym_size(1) : SymInt(1),
                               c10::multiply_integers(x.sym_sizes().slice(has_heads ? 2 : 1))})),
        sizes(x.sym_sizes()) {
    sizes[0] = plan.adjacency().targets();
  }

  static SymInt checked_rows(std::string_view op, const Tensor& x) {
    core::check_floating(op, "x", x);
    TORCH_CHECK(x.dim() > 0, op, ": x must be [M, ..], but has no axes");
    return x.sym_size(0);
  }

  GraphPlan plan;
  bool has_heads;
  Tensor rows;
  core::Sizes sizes;
};

// The winners are undefined for a sum or a mean.
std::tuple<Tensor, Tensor> gather(std::string_view op, const Tensor& x, const Edges& edges,
                                  const OptionalTensor& weight, std::string_view reduce,
                                  const core::OptionalSize& num_targets) {
  const Gathering gathering(op, x, edges, weight.value_or(Tensor()), num_targets);
  const auto& [plan, has_heads, rows, sizes] = gathering;
  const Tensor given = edge_weights(op, weight.value_or(Tensor()), x, plan);
  const Tensor weights = given.defined() && !has_heads ? given.unsqueeze(1) : given;
  if (reduce == "min" || reduce == "max") {
    const auto [values, winners] =
        graph::gather_extreme(op, rows, weights, plan.adjacency(), reduce == "min");
    return {values.view_symint(sizes), winners.view_symint(sizes)};
  }
  TORCH_CHECK(reduce == "sum" || reduce == "add" || reduce == "mean", op,
              ": reduce must be sum, mean, min or max, but is '", reduce, "'");
  return {graph::spmm(op, rows, weights, plan.adjacency(), reduce == "mean").view_symint(sizes),
          {}};
}

std::tuple<Tensor, Tensor> with_arg(const std::tuple<Tensor, Tensor>& found) {
  return {std::get<0>(found), std::get<1>(found).to(at::kLong, false, /*copy=*/true)};
}

Tensor normalized(const Tensor& weight, const Edges& edges, const SymInt& num_nodes) {
  constexpr std::string_view kOp = "normalize_edges";
  core::check_floating(kOp, "weight", weight);
  const GraphPlan plan = edges.plan(kOp, num_nodes, num_nodes);
  const graph::Adjacency adjacency = graph::Adjacency::unpack(kOp, plan.adjacency().pack(), weight);
  const Tensor wide = per_head(kOp, "weight", weight, {plan.adjacency().edges()}, "[E]", weight);
  const Tensor degrees = segment::reduce(wide, adjacency.by_target.by_offsets()).values;
  // The root never sees a 0, whose gradient would be NaN.
  const Tensor is_zero = graph::zero_degrees(kOp, degrees);
  const Tensor scales = segment::zero_where(is_zero, (degrees + is_zero).rsqrt());
  const auto at_ends = [&](const graph::Incidence& side) {
    return segment::gather(scales, plan.is_padded() ? side.by_offsets() : side.edges);
  };
  return (wide * at_ends(adjacency.by_source) * at_ends(adjacency.by_target))
      .to(weight.scalar_type());
}

// By name, a plan is the list of its tables. They share no memory, so that each can be a model's
// input.
std::vector<Tensor> tables_of_plan(const Tensor& edge_index, SymInt num_sources,
                                   core::OptionalSize num_targets) {
  const GraphPlan plan = Edges(edge_index).plan("graph_plan", num_sources, num_targets);
  std::vector<Tensor> tables;
  for (const graph::Incidence& side : {plan.adjacency().by_target, plan.adjacency().by_source}) {
    tables.insert(tables.end(),
                  {side.edges.index.clone(), side.edges.indptr, side.edges.order, side.neighbours});
  }
  return tables;
}

template <class Keys>
void define_overloads(torch::Library& library, const graph::Overload& overload) {
  using graph::edges_of;
  core::define_composite(
      library,
      overload.schema("gather_reduce", "Tensor x",
                      "Tensor? weight=None, str reduce='sum', SymInt? num_targets=None"),
      [](const Tensor& x, Keys edges, const OptionalTensor& weight, std::string_view reduce,
         core::OptionalSize num_targets) {
        constexpr std::string_view kOp = "gather_reduce";
        return std::get<0>(gather(kOp, x, edges_of(kOp, edges, x), weight, reduce, num_targets));
      });
  for (const std::string_view op : {"gather_min", "gather_max"}) {
    core::define_composite(
        library,
        overload.schema(op, "Tensor x", "Tensor? weight=None, SymInt? num_targets=None",
                        "(Tensor, Tensor)"),
        [op](const Tensor& x, Keys edges, const OptionalTensor& weight,
             core::OptionalSize num_targets) {
          return with_arg(gather(op, x, edges_of(op, edges, x), weight,
                                 op == "gather_min" ? "min" : "max", num_targets));
        });
  }
  core::define_composite(
      library,
      overload.schema("gather_attention", "Tensor x",
                      "Tensor source_score, Tensor target_score, Tensor? edge_score=None, "
                      "Tensor? factor=None, float negative_slope=0.2"),
      [](const Tensor& x, Keys edges, const Tensor& source_score, const Tensor& target_score,
         const OptionalTensor& edge_score, const OptionalTensor& factor, double negative_slope) {
        return gather_attention(x, edges_of("gather_attention", edges, x), source_score,
                                target_score, edge_score, factor, negative_slope);
      });
  core::define_composite(
      library, overload.schema("normalize_edges", "Tensor weight", "SymInt num_nodes"),
      [](const Tensor& weight, Keys edges, SymInt num_nodes) {
        return normalized(weight, edges_of("normalize_edges", edges, weight), num_nodes);
      });
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define_composite(
      library,
      "graph_plan(Tensor edge_index, SymInt num_sources, SymInt? num_targets=None) -> Tensor[]",
      tables_of_plan);
  graph::for_list_and_plan(
      [&]<class Keys>(std::type_identity<Keys>, const graph::Overload& overload) {
        define_overloads<Keys>(library, overload);
      });
}

}  // namespace

Tensor gather_reduce(const Tensor& x, const Edges& edges, const OptionalTensor& weight,
                     std::string_view reduce, std::optional<int64_t> num_targets) {
  return std::get<0>(gather("gather_reduce", x, edges, weight, reduce, num_targets));
}

WeightedGraph::WeightedGraph(GraphPlan plan, const Tensor& weight) : plan_(std::move(plan)) {
  constexpr std::string_view kOp = "WeightedGraph";
  core::check_floating(kOp, "weight", weight);
  core::check_shape(
      kOp, "weight", weight,
      core::SizesRef({plan_.adjacency().edges(), -1}).slice(0, weight.dim() == 2 ? 2 : 1),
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
  const GraphPlan plan =
      Edges(graph.plan_).plan(kOp, Gathering::checked_rows(kOp, x), std::nullopt);
  return graph::gather_sorted_sum(kOp, x, edge_weights(kOp, graph.by_target_, x, plan),
                                  edge_weights(kOp, graph.by_source_, x, plan), plan.adjacency());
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
  const SymInt heads = x.sym_size(1);
  const Tensor targets = per_head(kOp, "target_score", target_score, {-1, heads}, "[N, H]", x);
  const GraphPlan plan = edges.plan(kOp, x.sym_size(0), targets.sym_size(0));
  const Tensor factors =
      per_head(kOp, "factor", factor, {plan.adjacency().edges(), heads}, "[E, H]", x);
  return graph::attend(
      kOp, x,
      {.source = per_head(kOp, "source_score", source_score, {x.sym_size(0), heads}, "[M, H]", x),
       .target = targets,
       .edge =
           per_head(kOp, "edge_score", edge_score, {plan.adjacency().edges(), heads}, "[E, H]", x),
       .factor = factors.defined() ? factors.detach() : factors,
       .negative_slope = negative_slope},
      plan.adjacency());
}

Tensor normalize_edges(const Tensor& weight, const Edges& edges, int64_t num_nodes) {
  return normalized(weight, edges, num_nodes);
}

}  // namespace offgrid::ops
