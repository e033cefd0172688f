// Sums along edges and dot products across them are each other's derivatives.
#include "graph/primitives.h"

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include "core/checks.h"
#include "core/faults.h"
#include "core/launch.h"
#include "core/op.h"
#include "core/precision.h"
#include "core/saved.h"
#include "core/unfused.h"
#include "graph/launches.h"
#include "segment/primitives.h"

namespace offgrid::graph {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::if_defined;
using core::variable_list;

// What a backward pass knows of its call, besides the saved tensors.
struct Call {
  Adjacency graph;
  bool is_mean = false;
  double negative_slope = 0;

  [[nodiscard]] std::string_view op() const { return graph.by_target.edges.op; }

  [[nodiscard]] Tensor sum(const Tensor& x, const Tensor& weight, bool is_reversed,
                           const Tensor& owners = {}) const {
    return core::call<launch_sum>(x, if_defined(weight),
                                  (is_reversed ? graph.reversed() : graph).pack(), false,
                                  if_defined(owners), op());
  }
  [[nodiscard]] Tensor dots(const Tensor& sources, const Tensor& targets,
                            const Tensor& owners = {}) const {
    return core::call<launch_sddmm>(sources, targets, graph.pack(), if_defined(owners), op());
  }
};
using SavedCall = core::Saved<Call>;

bool needs_gradient(const OptionalTensor& tensor) {
  return tensor.has_value() && tensor->requires_grad();
}

// The gradients of x and of the weights, where each result is weight * x along its winning edge.
// Without `x`, the weights get none.
variable_list gradients_of_winners(const Call& call, bool wants_x, const Tensor& x,
                                   const Tensor& weight, const Tensor& winners,
                                   const Tensor& grad) {
  return {wants_x ? call.sum(grad, weight, true, winners) : Tensor(),
          x.defined() ? call.dots(x, grad, winners) : Tensor()};
}

// That result for given winners, which second derivatives of min and max need. Its gradients come
// from our kernels, since those of libtorch's gather would add up in varying order.
struct AlongWinners : core::Function<AlongWinners> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const OptionalTensor& weight,
                        const Tensor& winners, const Call& call) {
    SavedCall::put(context, call);
    context->save_for_backward(
        {needs_gradient(weight) ? x : Tensor(), weight.value_or(Tensor()), winners});
    // An extra edge from an extra node wins where there is no other.
    const auto taken = [&](const Tensor& rows, const Tensor& index) {
      return at::constant_pad_nd(rows, {0, 0, 0, 0, 0, 1})
          .expand({-1, -1, x.size(2)})
          .gather(0, index);
    };
    const Tensor edges = winners.to(at::kLong);
    const Tensor sources = at::constant_pad_nd(call.graph.by_source.edges.index, {0, 1},
                                               core::fixed(call.graph.sources()));
    const Tensor values = taken(x, sources.to(at::kLong).take(edges));
    return weight.has_value() ? (values * taken(weight->unsqueeze(2), edges)).to(x.scalar_type())
                              : values;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    variable_list gradients =
        gradients_of_winners(SavedCall::get(context), context->needs_input_grad(0), saved[0],
                             saved[1], saved[2], grads[0]);
    gradients.resize(4);
    return gradients;
  }
};

struct Sum : core::Function<Sum> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const OptionalTensor& weight,
                        const PackedGraph& graph, bool is_mean, const OptionalTensor& owners,
                        std::string_view op) {
    SavedCall::put(context, {.graph = Adjacency::unpack(op, graph, x), .is_mean = is_mean});
    context->save_for_backward({needs_gradient(weight) ? x : Tensor(), weight.value_or(Tensor()),
                                owners.value_or(Tensor())});
    return core::below<launch_sum>(x, weight, graph, is_mean, owners, op);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Call& call = SavedCall::get(context);
    const variable_list saved = context->get_saved_variables();
    Tensor grad = grads[0];
    if (const Tensor& owners = saved[2]; owners.defined()) {  // so this sum goes against the edges
      const Call forth{.graph = call.graph.reversed()};
      return core::leading_gradients(
          launch_sum, {context->needs_input_grad(0)
                           ? AlongWinners::apply(grad, if_defined(saved[1]), owners, forth)
                           : Tensor(),
                       saved[0].defined() ? forth.dots(grad, saved[0], owners) : Tensor()});
    }
    if (call.is_mean && !grad.is_meta()) {
      const Tensor counts = call.graph.by_target.edges.indptr.diff().clamp_min(1).view({-1, 1, 1});
      grad = (grad / counts.to(core::sum_dtype(grad.scalar_type()))).to(grad.scalar_type());
    }
    return core::leading_gradients(
        launch_sum, {context->needs_input_grad(0) ? call.sum(grad, saved[1], true) : Tensor(),
                     saved[0].defined() ? call.dots(saved[0], grad) : Tensor()});
  }
};

// Autograd would spend longer on a view than a small graph's sum takes, so these lie below it.
Tensor sorted_sum(std::string_view op, const Tensor& x, const Tensor& weight,
                  const Adjacency& graph) {
  core::keep_for_current_stream(weight);
  const bool has_heads = weight.dim() == 2;
  const Tensor rows =
      x.reshape_symint({x.sym_size(0), has_heads ? x.sym_size(1) : SymInt(1),
                        c10::multiply_integers(x.sym_sizes().slice(has_heads ? 2 : 1))});
  core::Sizes sizes(x.sym_sizes());
  sizes[0] = graph.targets();
  return at::_unsafe_view_symint(
      core::call<launch_sum>(rows, has_heads ? weight : weight.unsqueeze(1), graph.pack(), false,
                             OptionalTensor(), op),
      sizes);
}

// The graph has no orders, so an edge's number is its place on whichever side is read.
struct SortedSum : core::Function<SortedSum> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& by_target,
                        const Tensor& by_source, const Adjacency& graph, std::string_view op) {
    SavedCall::put(context, {.graph = graph});
    context->save_for_backward({by_target, by_source});
    return sorted_sum(op, x, by_target, graph);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Call& call = SavedCall::get(context);
    const variable_list saved = context->get_saved_variables();
    return {gather_sorted_sum(call.op(), grads[0], saved[1], saved[0], call.graph.reversed()),
            {},
            {},
            {},
            {}};
  }
};

struct Sddmm : core::Function<Sddmm> {
  static Tensor forward(AutogradContext* context, const Tensor& sources, const Tensor& targets,
                        const PackedGraph& graph, const OptionalTensor& owners,
                        std::string_view op) {
    SavedCall::put(context, {.graph = Adjacency::unpack(op, graph, sources)});
    context->save_for_backward({sources, targets, owners.value_or(Tensor())});
    return core::below<launch_sddmm>(sources, targets, graph, owners, op);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Call& call = SavedCall::get(context);
    const variable_list saved = context->get_saved_variables();
    const Tensor& owners = saved[2];
    Tensor of_targets;
    if (context->needs_input_grad(1)) {
      of_targets = owners.defined()
                       ? AlongWinners::apply(saved[0], OptionalTensor(grads[0]), owners, call)
                       : call.sum(saved[0], grads[0], false);
    }
    return core::leading_gradients(
        launch_sddmm,
        {context->needs_input_grad(0) ? call.sum(saved[1], grads[0], true, owners) : Tensor(),
         of_targets});
  }
};

struct Extreme : core::Function<Extreme> {
  static variable_list forward(AutogradContext* context, const Tensor& x,
                               const OptionalTensor& weight, const PackedGraph& graph, bool is_min,
                               std::string_view op) {
    const auto [values, winners] = core::below<launch_extreme>(x, weight, graph, is_min, op);
    SavedCall::put(context, {.graph = Adjacency::unpack(op, graph, x)});
    context->save_for_backward(
        {needs_gradient(weight) ? x : Tensor(), weight.value_or(Tensor()), winners});
    context->mark_non_differentiable({winners});
    context->set_materialize_grads(false);
    return {values, winners};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Call& call = SavedCall::get(context);
    const variable_list saved = context->get_saved_variables();
    if (!grads[0].defined()) {
      return core::leading_gradients(launch_extreme, {});
    }
    const variable_list gradients = gradients_of_winners(call, context->needs_input_grad(0),
                                                         saved[0], saved[1], saved[2], grads[0]);
    return core::leading_gradients(launch_extreme, {gradients[0], gradients[1]});
  }
};

// From (x, source_score, target_score, edge_score, factor), in steps that have second derivatives.
Tensor unfused_attention(const Call& call, const variable_list& in, const Tensor& lse) {
  const segment::Grouping targets = call.graph.by_target.by_offsets();
  Tensor scores = segment::gather(in[1], call.graph.by_source.by_offsets());
  scores = (in[3].defined() ? scores + in[3] : scores) + segment::gather(in[2], targets);
  // Any constant would do. This one prevents overflow, and is -inf only where all scores are.
  const Tensor shift = segment::gather(segment::zero_where(lse.isinf(), lse), targets);
  const Tensor powers = (at::leaky_relu(scores, call.negative_slope) - shift).exp();
  const Tensor totals = segment::gather(segment::reduce(powers, targets).values, targets);
  const Tensor alpha = powers / (totals + (totals == 0));
  return call.sum(in[0], in[4].defined() ? alpha * in[4] : alpha, false);
}

struct Attention : core::Function<Attention> {
  static variable_list forward(AutogradContext* context, const Tensor& x,
                               const Tensor& source_score, const Tensor& target_score,
                               const OptionalTensor& edge_score, const OptionalTensor& factor,
                               const PackedGraph& graph, double negative_slope,
                               std::string_view op) {
    const auto [out, lse] = core::below<launch_attention>(x, source_score, target_score, edge_score,
                                                          factor, graph, negative_slope, op);
    SavedCall::put(context,
                   {.graph = Adjacency::unpack(op, graph, x), .negative_slope = negative_slope});
    context->save_for_backward({x, source_score, target_score, edge_score.value_or(Tensor()),
                                factor.value_or(Tensor()), lse, out});
    context->mark_non_differentiable({lse});
    context->set_materialize_grads(false);
    return {out, lse};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Call& call = SavedCall::get(context);
    const variable_list saved = context->get_saved_variables();
    const Tensor& grad = grads[0];
    if (!grad.defined()) {
      return core::leading_gradients(launch_attention, {});
    }
    if (at::GradMode::is_enabled()) {
      const variable_list found = core::unfused_gradients(
          {saved.begin(), saved.begin() + 5}, grad,
          [&](const variable_list& in) { return unfused_attention(call, in, saved[5]); });
      return core::leading_gradients(launch_attention, {found[0], found[1], found[2], found[3]});
    }
    const Tensor delta = (saved[6].to(saved[5].scalar_type()) * grad).sum(2);
    const auto [grad_scores, weights] = core::below<launch_attention_backward>(
        saved[0], saved[1], saved[2], if_defined(saved[3]), if_defined(saved[4]), saved[5], delta,
        grad, call.graph.pack(), call.negative_slope, call.op());
    return core::leading_gradients(
        launch_attention, {context->needs_input_grad(0) ? call.sum(grad, weights, true) : Tensor(),
                           segment::reduce(grad_scores, call.graph.by_source.by_offsets()).values,
                           segment::reduce(grad_scores, call.graph.by_target.by_offsets()).values,
                           saved[3].defined() ? grad_scores : Tensor()});
  }
};

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<launch_sum, Sum>(library,
                                "_spmm(Tensor x, Tensor? weight, Tensor?[] graph, bool is_mean, "
                                "Tensor? owners, str op) -> Tensor");
  core::define<launch_sddmm, Sddmm>(library,
                                    "_sddmm(Tensor sources, Tensor targets, Tensor?[] graph, "
                                    "Tensor? owners, str op) -> Tensor");
  core::define<launch_extreme, Extreme>(library,
                                        "_spmm_extreme(Tensor x, Tensor? weight, Tensor?[] graph, "
                                        "bool is_min, str op) -> (Tensor, Tensor)");
  core::define<launch_attention, Attention>(
      library,
      "_gather_attention(Tensor x, Tensor source_score, Tensor target_score, Tensor? edge_score, "
      "Tensor? factor, Tensor?[] graph, float negative_slope, str op) -> (Tensor, Tensor)");
  core::define<launch_attention_backward>(
      library,
      "_gather_attention_backward(Tensor x, Tensor source_score, Tensor target_score, "
      "Tensor? edge_score, Tensor? factor, Tensor lse, Tensor delta, Tensor grad, Tensor?[] graph, "
      "float negative_slope, str op) -> (Tensor, Tensor)");
  core::define<launch_degree_check>(library, "_check_degrees(Tensor degrees, str op) -> Tensor");
}

}  // namespace

Tensor spmm(std::string_view op, const Tensor& x, const Tensor& weight, const Adjacency& graph,
            bool is_mean) {
  return core::call<launch_sum>(x, if_defined(weight), graph.pack(), is_mean, std::nullopt, op);
}

Tensor sddmm(std::string_view op, const Tensor& sources, const Tensor& targets,
             const Adjacency& graph) {
  return core::call<launch_sddmm>(sources, targets, graph.pack(), std::nullopt, op);
}

Tensor gather_sorted_sum(std::string_view op, const Tensor& x, const Tensor& by_target,
                         const Tensor& by_source, Adjacency graph) {
  graph.by_target.edges.order.reset();
  graph.by_source.edges.order.reset();
  graph.by_target.edges.op = graph.by_source.edges.op = core::lasting_name(op);
  return core::is_tracked(x) ? SortedSum::apply(x, by_target, by_source, graph, op)
                             : sorted_sum(op, x, by_target, graph);
}

std::tuple<Tensor, Tensor> gather_extreme(std::string_view op, const Tensor& x,
                                          const Tensor& weight, const Adjacency& graph,
                                          bool is_min) {
  return core::call<launch_extreme>(x, if_defined(weight), graph.pack(), is_min, op);
}

Tensor attend(std::string_view op, const Tensor& x, const AttentionTerms& terms,
              const Adjacency& graph) {
  return std::get<0>(core::call<launch_attention>(x, terms.source, terms.target,
                                                  if_defined(terms.edge), if_defined(terms.factor),
                                                  graph.pack(), terms.negative_slope, op));
}

Tensor zero_degrees(std::string_view op, const Tensor& degrees) {
  return core::below<launch_degree_check>(degrees, op);
}

}  // namespace offgrid::graph
