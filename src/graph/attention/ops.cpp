// Attention over edges, with dot products or GATv2's scores.
#include <cmath>

#include <ATen/ATen.h>

#include "offgrid/ops/messages.h"

#include "core/saved.h"
#include "core/unfused.h"
#include "graph/arguments.h"
#include "graph/attention/kernels.h"
#include "graph/by_name.h"
#include "graph/fused.h"
#include "graph/pack_launches.h"
#include "graph/primitives.h"

namespace offgrid::graph {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;

constexpr std::string_view kDotAttention = "gather_dot_attention";
constexpr std::string_view kAdditiveAttention = "gather_additive_attention";

// Its operands are the keys, the queries, and then the values or, with a slope, `att`.
struct EdgeAttention {
  Adjacency graph;
  std::optional<double> negative_slope;

  [[nodiscard]] std::string_view op() const {
    return negative_slope.has_value() ? kAdditiveAttention : kDotAttention;
  }

  [[nodiscard]] Tensor composed(const variable_list& in) const {
    const Tensor scores = negative_slope.has_value()
                              ? ops::additive_scores(in[0], in[1], in[2], ops::GraphPlan(graph),
                                                     std::nullopt, std::nullopt, *negative_slope)
                              : sddmm(op(), in[0], in[1], graph);
    const segment::Grouping rows = graph.by_target.by_offsets();
    const Tensor tops = segment::reduce(scores.detach(), rows, {.reduce = "max"}).values;
    const Tensor powers = (scores - segment::gather(tops, rows)).exp();
    const Tensor totals = segment::gather(segment::reduce(powers, rows).values, rows);
    // Only a spare edge's total is 0.
    return spmm(op(), in[negative_slope.has_value() ? 0 : 2], powers / (totals + totals.eq(0)),
                graph,
                /*is_mean=*/false);
  }

  [[nodiscard]] EdgeAttentionParams describe(const variable_list& in, const Tensor& y,
                                             const Tensor& softmax_sums) const {
    return {.dtype = core::kernel_dtype(y.scalar_type()),
            .by_target = graph.rows_by_target(),
            .heads = static_cast<int>(y.size(1)),
            .channels = static_cast<int>(y.size(2)),
            .keys = core::input_data(in[0]),
            .queries = core::input_data(in[1]),
            .values = negative_slope.has_value() ? nullptr : core::input_data(in[2]),
            .att = negative_slope.has_value() ? input_as<float>(in[2]) : nullptr,
            .negative_slope = static_cast<float>(negative_slope.value_or(0)),
            .y = core::output_data(y),
            .softmax_sums = core::output_as<SoftmaxSum>(softmax_sums)};
  }
};

// libtorch is slow to add up many narrow rows, so they first lie side by side.
Tensor sum_of_parts(const Tensor& parts) {
  constexpr int64_t kManyParts = 8192;
  return (parts.size(0) < kManyParts ? parts : parts.unflatten(0, {-1, kAttPartStep}).sum(0))
      .sum(0);
}

struct FusedEdgeAttention : core::Function<FusedEdgeAttention> {
  static Tensor forward(AutogradContext* context, const Tensor& keys, const Tensor& queries,
                        const Tensor& third, const EdgeAttention& call) {
    core::Launch launch(call.op(), keys.device());
    Tensor y = core::allocate(queries.sym_sizes(), keys.scalar_type(), keys.device());
    const Tensor softmax_sums =
        core::allocate({y.size(0), y.size(1), 2}, at::kFloat, keys.device());
    launch.on_cuda(call.describe({keys, queries, third}, y, softmax_sums));
    core::Saved<EdgeAttention>::put(context, call);
    context->save_for_backward({keys, queries, third, y, softmax_sums});
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const EdgeAttention& call = core::Saved<EdgeAttention>::get(context);
    const variable_list saved = context->get_saved_variables();
    if (at::GradMode::is_enabled()) {
      variable_list gradients =
          core::unfused_gradients({saved[0], saved[1], saved[2]}, grads[0],
                                  [&](const variable_list& in) { return call.composed(in); });
      gradients.emplace_back();
      return gradients;
    }
    const Tensor dy = aligned_rows(grads[0]);
    const bool is_additive = call.negative_slope.has_value();
    core::Launch launch(call.op(), dy.device());
    const EdgeAttentionParams params = call.describe(saved, saved[3], saved[4]);
    const Tensor of_queries = core::allocate(dy.sym_sizes(), dy.scalar_type(), dy.device());
    const auto of_sources = [&] {
      return core::allocate(saved[0].sym_sizes(), dy.scalar_type(), dy.device());
    };
    const Tensor of_keys = of_sources();
    const Tensor of_values = is_additive ? Tensor() : of_sources();
    const Tensor of_att = core::allocate(
        {is_additive ? att_parts(params) : 0, dy.size(1), dy.size(2)}, at::kFloat, dy.device());
    launch.on_cuda(EdgeAttentionGradientParams{
        params, call.graph.reversed().rows_by_target(), core::input_data(dy),
        core::output_data(of_queries), core::output_data(of_keys), core::output_data(of_values),
        core::output_as<float>(of_att)});
    return {of_keys, of_queries, is_additive ? sum_of_parts(of_att) : of_values, Tensor()};
  }
};

Tensor attend_over_edges(EdgeAttention call, const variable_list& in) {
  const int64_t channels = core::fixed_size(in[0], 2);
  call.graph = graph_for(call.op(), call.graph, in[0]);
  if (!suits_fused_kernels(in) || channels > kMaxHeadChannels || in[0].size(1) > kMaxHeads) {
    return call.composed(in);
  }
  const auto ready = [&](size_t i) { return aligned_rows(padded_channels(in[i])); };
  return first_channels(FusedEdgeAttention::apply(ready(0), ready(1), ready(2), call), channels);
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  for_list_and_plan([&]<class Keys>(std::type_identity<Keys>, const Overload& overload) {
    core::define_composite(
        library, overload.schema(kDotAttention, "Tensor keys, Tensor queries, Tensor values", ""),
        [](const Tensor& keys, const Tensor& queries, const Tensor& values, Keys edges) {
          return ops::gather_dot_attention(keys, queries, values,
                                           edges_of(kDotAttention, edges, keys));
        });
    core::define_composite(
        library,
        overload.schema(kAdditiveAttention, "Tensor x_src, Tensor x_dst, Tensor att",
                        "float negative_slope=0.2"),
        [](const Tensor& x_src, const Tensor& x_dst, const Tensor& att, Keys edges, double slope) {
          return ops::gather_additive_attention(x_src, x_dst, att,
                                                edges_of(kAdditiveAttention, edges, x_src), slope);
        });
  });
}

}  // namespace
}  // namespace offgrid::graph

namespace offgrid::ops {

using at::Tensor;

Tensor gather_dot_attention(const Tensor& keys, const Tensor& queries, const Tensor& values,
                            const Edges& edges) {
  constexpr std::string_view kOp = graph::kDotAttention;
  const GraphPlan plan = graph::plan_between_heads(kOp, keys, queries, edges, "keys", "queries");
  core::check_shape(kOp, "values", values, keys.sym_sizes(), "[M, H, C]");
  core::check_like(kOp, "values", values, keys.sym_sizes(), "keys", keys);
  return graph::attend_over_edges({plan.adjacency(), std::nullopt}, {keys, queries, values});
}

Tensor gather_additive_attention(const Tensor& x_src, const Tensor& x_dst, const Tensor& att,
                                 const Edges& edges, double negative_slope) {
  constexpr std::string_view kOp = graph::kAdditiveAttention;
  const GraphPlan plan = graph::plan_between_heads(kOp, x_src, x_dst, edges);
  TORCH_CHECK(std::isfinite(negative_slope), kOp, ": negative_slope must be finite, but is ",
              negative_slope);
  return graph::attend_over_edges(
      {plan.adjacency(), negative_slope},
      {x_src, x_dst,
       graph::in_sum_dtype(kOp, "att", att, x_src.sym_sizes().slice(1), "[H, C]", x_src)});
}

}  // namespace offgrid::ops
