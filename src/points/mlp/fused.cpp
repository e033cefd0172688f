// The fused kernels behind autograd.
#include <algorithm>
#include <iterator>
#include <utility>

#include <ATen/TensorOperators.h>

#include "core/checks.h"
#include "core/op.h"
#include "core/saved.h"
#include "points/mlp/passes.h"
#include "points/neighbours.h"

namespace offgrid::points::mlp {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;

// Returns the gradients in the places of their tensors.
Problem fused_gradients(const PackedProblem& packed, const Problem& problem, const Outputs& outputs,
                        const Tensor& gradient) {
  const auto [of_first, of_direct, layers] = backward_pass(
      packed, outputs, gradient, wants_gradient(problem.table) || wants_gradient(problem.addend),
      wants_gradient(problem.direct) || wants_gradient(problem.origins));
  const NeighbourLists lists{
      .op = problem.op,
      .index = problem.pool == Pool::kNone ? problem.source : problem.source.flatten(),
      .weight = problem.neighbour_weight};
  Problem gradients{.addend = of_first, .layers = layers};
  if (wants_gradient(problem.table)) {
    gradients.table = scatter_add(of_first, lists, problem.table.sym_sizes());
  }
  if (wants_gradient(problem.direct)) {
    gradients.direct = scatter_add(of_direct, lists, problem.direct.sym_sizes());
  }
  if (wants_gradient(problem.origins)) {
    gradients.origins =
        -of_direct.narrow(1, 0, 3).unflatten_symint(0, problem.source.sym_sizes()).sum(1);
  }
  return gradients;
}

// Its arguments are the problem's operands that want gradients, so that autograd sees them.
struct FusedMlp : core::Function<FusedMlp> {
  static Tensor forward(AutogradContext* context, at::TensorList /*wanting*/,
                        const Problem& problem) {
    PackedProblem packed = PackedProblem::of(problem);
    const Outputs outputs = forward_pass(packed);
    variable_list tensors{outputs.norms, outputs.best, outputs.winners};
    for (const std::optional<Tensor>& tensor : packed.read.vec()) {
      tensors.push_back(tensor.value_or(Tensor()));
    }
    context->save_for_backward(std::move(tensors));
    core::Saved<PackedProblem>::put(context, {.read = OptionalTensors(),
                                              .settings = std::move(packed.settings),
                                              .rates = std::move(packed.rates),
                                              .op = packed.op,
                                              .process_sums = std::move(packed.process_sums)});
    return outputs.result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    PackedProblem packed = core::Saved<PackedProblem>::get(context);
    packed.read = OptionalTensors();  // a List is a handle, which the saved copy shares
    for (const Tensor& tensor : at::TensorList(saved).slice(3)) {
      packed.read.push_back(core::if_defined(tensor));
    }
    Problem problem = packed.unpack();
    const std::vector<Tensor*> operands = problem.operands();
    variable_list gradients;
    if (at::GradMode::is_enabled()) {
      gradients = differentiate_again(
          operands, [&] { return run_composed(problem, run_plain_layers); }, grads[0]);
    } else {
      const at::AutoDispatchBelowADInplaceOrView unrecorded;
      Problem in_place = fused_gradients(
          packed, problem, {.norms = saved[0], .best = saved[1], .winners = saved[2]}, grads[0]);
      std::ranges::transform(in_place.operands(), std::back_inserter(gradients),
                             [](const Tensor* gradient) { return *gradient; });
    }
    return node_results(operands, gradients);
  }
};

}  // namespace

Tensor run_fused(const Problem& problem) {
  Problem copy = problem;
  const variable_list wanting = node_arguments(problem.op, copy.operands());
  return FusedMlp::apply(at::TensorList(wanting), problem);
}

}  // namespace offgrid::points::mlp
