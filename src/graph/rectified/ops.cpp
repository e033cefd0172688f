// GATv2's scores and GINE's sum: their checks, derivatives and schemas.
#include <cmath>

#include <ATen/ATen.h>

#include "offgrid/ops/messages.h"

#include "core/precision.h"
#include "core/saved.h"
#include "core/unfused.h"
#include "graph/arguments.h"
#include "graph/by_name.h"
#include "graph/pack_launches.h"
#include "graph/rectified/launches.h"
#include "segment/primitives.h"

namespace offgrid::graph {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;

// A row for each edge, in the dtype of the sums.
Tensor rows_at(const Tensor& nodes, const Incidence& side) {
  return segment::gather(nodes.to(core::sum_dtype(nodes.scalar_type())), side.by_offsets());
}

struct AdditiveScoresFunction : core::Function<AdditiveScoresFunction> {
  static variable_list forward(AutogradContext* context, const Tensor& sources,
                               const Tensor& targets, const Tensor& att,
                               const std::optional<Tensor>& features,
                               const std::optional<Tensor>& weight,
                               const segment::PackedGrouping& packed, double negative_slope) {
    const auto [scores, signs] = core::below<launch_additive_scores>(
        sources, targets, att, features, weight, packed, negative_slope);
    core::Saved<Adjacency>::put(context, Adjacency::unpack(kAdditiveScores, packed, sources));
    context->save_for_backward(
        {sources, targets, att, features.value_or(Tensor()), weight.value_or(Tensor()), signs});
    context->saved_data["slope"] = negative_slope;
    context->mark_non_differentiable({signs});
    context->set_materialize_grads(false);
    return {scores, signs};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Adjacency& graph = core::Saved<Adjacency>::get(context);
    variable_list saved = context->get_saved_variables();
    const Tensor signs = saved.back();
    saved.pop_back();
    const double slope = context->saved_data["slope"].toDouble();
    variable_list gradients;
    if (grads[0].defined() && at::GradMode::is_enabled()) {
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      gradients = core::unfused_gradients(saved, grads[0], [&](const variable_list& in) {
        Tensor z = rows_at(in[0], graph.by_source) + rows_at(in[1], graph.by_target);
        if (in[3].defined()) {
          const Tensor is_used =
              rows_at(in[1].new_ones_symint({graph.targets(), 1}), graph.by_target);
          z = z + in[3].mm(in[4]).view_as(z) * is_used.unsqueeze(2);
        }
        return (at::leaky_relu(z, slope) * in[2]).sum(2);
      });
    } else if (grads[0].defined()) {
      const bool for_features = saved[3].defined() && context->needs_input_grad(3);
      gradients = core::below<launch_additive_scores_backward>(
          saved[0], saved[1], saved[2], core::if_defined(saved[3]), core::if_defined(saved[4]),
          signs, grads[0], graph.pack(), slope, for_features);
      gradients[3] = for_features ? gradients[3] : Tensor();
      gradients[4] = saved[4].defined() ? gradients[4] : Tensor();
    }
    gradients.resize(7);
    return gradients;
  }
};

struct ReluSumFunction : core::Function<ReluSumFunction> {
  static variable_list forward(AutogradContext* context, const Tensor& x, const Tensor& features,
                               const std::optional<Tensor>& weight,
                               const segment::PackedGrouping& packed) {
    const auto [sums, signs] = core::below<launch_relu_sum>(x, features, weight, packed);
    core::Saved<Adjacency>::put(context, Adjacency::unpack(kReluSum, packed, x));
    context->save_for_backward({x, features, weight.value_or(Tensor()), signs});
    context->mark_non_differentiable({signs});
    context->set_materialize_grads(false);
    return {sums, signs};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Adjacency& graph = core::Saved<Adjacency>::get(context);
    variable_list saved = context->get_saved_variables();
    const Tensor signs = saved.back();
    saved.pop_back();
    variable_list gradients;
    if (grads[0].defined() && at::GradMode::is_enabled()) {
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      gradients = core::unfused_gradients(saved, grads[0], [&](const variable_list& in) {
        const Tensor z =
            rows_at(in[0], graph.by_source) + (in[2].defined() ? in[1].mm(in[2]) : in[1]);
        return segment::reduce(z.relu(), graph.by_target.by_offsets())
            .values.to(in[0].scalar_type());
      });
    } else if (grads[0].defined()) {
      const bool for_features = context->needs_input_grad(1);
      gradients = core::below<launch_relu_sum_backward>(saved[1], core::if_defined(saved[2]), signs,
                                                        grads[0], graph.pack(), for_features);
      gradients[1] = for_features ? gradients[1] : Tensor();
      gradients[2] = saved[2].defined() ? gradients[2] : Tensor();
    }
    gradients.resize(4);
    return gradients;
  }
};

// `weight` [H C, D] as the kernels take it: [D, H x padded C].
Tensor projection_weight(std::string_view op, const Tensor& weight, const Tensor& features,
                         int64_t heads, int64_t channels, std::string_view shape, const Tensor& x) {
  const int64_t depth = core::fixed_size(features, 1);
  const Tensor wide = in_sum_dtype(op, "weight", weight, {heads * channels, depth}, shape, x);
  return padded_channels(wide.t().reshape({depth, heads, channels})).flatten(1);
}

Tensor relu_sum(const Tensor& x, const Tensor& edge_attr, const ops::Edges& edges,
                const std::optional<Tensor>& weight, const core::OptionalSize& num_targets) {
  core::check_floating(kReluSum, "x", x);
  core::check_shape(kReluSum, "x", x, {-1, -1}, "[M, F]");
  const ops::GraphPlan plan = edges.plan(kReluSum, x.sym_size(0), num_targets);
  const int64_t channels = core::fixed_size(x, 1);
  Tensor features;
  std::optional<Tensor> projection;
  if (weight.has_value() && weight->defined()) {
    features =
        in_sum_dtype(kReluSum, "edge_attr", edge_attr, {plan.adjacency().edges(), -1}, "[E, D]", x);
    projection = projection_weight(kReluSum, *weight, features, 1, channels, "[F, D]", x);
  } else {
    core::check_like(kReluSum, "edge_attr", edge_attr, {plan.adjacency().edges(), channels}, "x",
                     x);
    features = padded_channels(edge_attr);
  }
  return first_channels(std::get<0>(core::call<launch_relu_sum>(
                            padded_channels(x), features, projection, plan.adjacency().pack())),
                        channels);
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<launch_additive_scores, AdditiveScoresFunction>(
      library,
      "_additive_scores(Tensor sources, Tensor targets, Tensor att, Tensor? features, "
      "Tensor? weight, Tensor?[] graph, float negative_slope) -> (Tensor, Tensor)");
  core::define<launch_additive_scores_backward>(
      library,
      "_additive_scores_backward(Tensor sources, Tensor targets, Tensor att, Tensor? features, "
      "Tensor? weight, Tensor signs, Tensor grad, Tensor?[] graph, float negative_slope, "
      "bool for_features) -> Tensor[]");
  core::define<launch_relu_sum, ReluSumFunction>(
      library,
      "_relu_sum(Tensor x, Tensor features, Tensor? weight, Tensor?[] graph) -> (Tensor, Tensor)");
  core::define<launch_relu_sum_backward>(
      library,
      "_relu_sum_backward(Tensor features, Tensor? weight, Tensor signs, Tensor grad, "
      "Tensor?[] graph, bool for_features) -> Tensor[]");
  for_list_and_plan([&]<class Keys>(std::type_identity<Keys>, const Overload& overload) {
    using Maybe = const std::optional<Tensor>&;
    core::define_composite(
        library,
        overload.schema(kAdditiveScores, "Tensor x_src, Tensor x_dst, Tensor att",
                        "Tensor? edge_attr=None, Tensor? weight=None, float negative_slope=0.2"),
        [](const Tensor& x_src, const Tensor& x_dst, const Tensor& att, Keys edges, Maybe edge_attr,
           Maybe weight, double slope) {
          return ops::additive_scores(x_src, x_dst, att, edges_of(kAdditiveScores, edges, x_src),
                                      edge_attr, weight, slope);
        });
    core::define_composite(library,
                           overload.schema(kReluSum, "Tensor x, Tensor edge_attr",
                                           "Tensor? weight=None, SymInt? num_targets=None"),
                           [](const Tensor& x, const Tensor& edge_attr, Keys edges, Maybe weight,
                              core::OptionalSize targets) {
                             return relu_sum(x, edge_attr, edges_of(kReluSum, edges, x), weight,
                                             targets);
                           });
  });
}

}  // namespace
}  // namespace offgrid::graph

namespace offgrid::ops {

using at::Tensor;

Tensor additive_scores(const Tensor& x_src, const Tensor& x_dst, const Tensor& att,
                       const Edges& edges, const std::optional<Tensor>& edge_attr,
                       const std::optional<Tensor>& weight, double negative_slope) {
  constexpr std::string_view kOp = graph::kAdditiveScores;
  const GraphPlan plan = graph::plan_between_heads(kOp, x_src, x_dst, edges);
  const int64_t heads = core::fixed_size(x_src, 1);
  const int64_t channels = core::fixed_size(x_src, 2);
  TORCH_CHECK(std::isfinite(negative_slope), kOp, ": negative_slope must be finite, but is ",
              negative_slope);
  const bool has_features = edge_attr.has_value() && edge_attr->defined();
  TORCH_CHECK(has_features == (weight.has_value() && weight->defined()), kOp,
              ": give both edge_attr and weight, or neither");
  Tensor features;
  Tensor projection;
  if (has_features) {
    features = graph::in_sum_dtype(kOp, "edge_attr", *edge_attr, {plan.adjacency().edges(), -1},
                                   "[E, D]", x_src);
    projection =
        graph::projection_weight(kOp, *weight, features, heads, channels, "[H C, D]", x_src);
  }
  return std::get<0>(core::call<graph::launch_additive_scores>(
      graph::padded_channels(x_src), graph::padded_channels(x_dst),
      graph::padded_channels(
          graph::in_sum_dtype(kOp, "att", att, {heads, channels}, "[H, C]", x_src)),
      core::if_defined(features), core::if_defined(projection), plan.adjacency().pack(),
      negative_slope));
}

Tensor gather_relu_sum(const Tensor& x, const Tensor& edge_attr, const Edges& edges,
                       const std::optional<Tensor>& weight, std::optional<int64_t> num_targets) {
  return graph::relu_sum(x, edge_attr, edges, weight, num_targets);
}

}  // namespace offgrid::ops
