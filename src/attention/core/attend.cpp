#include "attention/core/attend.h"

#include <limits>
#include <optional>

#include <ATen/TensorOperators.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/zeros_like.h>

#include "attention/core/operands.h"
#include "attention/layout/layout.h"
#include "core/checks.h"
#include "core/once_differentiable.h"
#include "core/saved.h"

namespace offgrid::attention {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;
using Prior = std::shared_ptr<const PriorAttention>;

// Those of the query, key, value, bias and sinks.
variable_list gradients(Operands operands, const Prior& prior, const Results& results,
                        Wanted wanted) {
  Pattern& pattern = operands.pattern;
  const auto [statistics, addends] =
      prior != nullptr
          ? prior->gradients(results, pattern.masks_queries == 1 ? pattern.mask : Tensor())
          : std::tuple(statistics_pass(pattern.op, results), Tensor());
  if (wanted.keys && pattern.by_query.defined() && !pattern.by_key.defined()) {
    pattern.by_key = transposed_bits(pattern.op, pattern.by_query,
                                     core::ceil_div(operands.key.sym_size(2), pattern.block_size));
  }
  const Gradients of = backward_pass(operands, results.grad_output, statistics, addends, wanted);
  Tensor of_sinks;
  if (pattern.sinks.defined()) {
    // A sink's dS is its P times (0 - delta).
    const Tensor weights = (pattern.sinks.unsqueeze(1) - statistics.select(3, 0)).exp();
    of_sinks = -(weights * statistics.select(3, 1)).sum(at::IntArrayRef{0, 2});
  }
  return {wanted.query ? of.query : Tensor(), wanted.keys ? of.key : Tensor(),
          wanted.keys ? of.value : Tensor(), wanted.key_bias ? of.key_bias : Tensor(), of_sinks};
}

struct Attend : core::Function<Attend> {
  using State = std::pair<Pattern, Prior>;

  static variable_list forward(AutogradContext* context, const Tensor& query, const Tensor& key,
                               const Tensor& value, const std::optional<Tensor>& /*key_bias*/,
                               const std::optional<Tensor>& /*sinks*/, Pattern pattern,
                               const Prior& prior) {
    if (pattern.dropout > 0) {
      // Drawn on the device, so that each replay of a CUDA graph draws anew.
      pattern.seeds =
          at::randint(std::numeric_limits<int64_t>::max(), {2}, query.options().dtype(at::kLong));
    }
    const auto [output, lse] =
        forward_pass({query, key, value, pattern}, prior != nullptr ? prior->output() : Tensor(),
                     prior != nullptr ? prior->lse() : Tensor());
    // The pattern holds the last five too. Saving them catches a caller who changes one in place.
    context->save_for_backward({query, key, value, output, lse, pattern.key_bias, pattern.sinks,
                                pattern.mask, pattern.key_range, pattern.alibi_slopes});
    context->set_materialize_grads(false);
    core::Saved<State>::put(context, {std::move(pattern), prior});
    return {output, lse};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const State& state = core::Saved<State>::get(context);
    const Pattern& pattern = state.first;
    const variable_list saved = context->get_saved_variables();
    const bool for_bias = pattern.key_bias.defined() && context->needs_input_grad(3);
    const Wanted wanted{
        .query = context->needs_input_grad(0),
        .keys = for_bias || context->needs_input_grad(1) || context->needs_input_grad(2),
        .key_bias = for_bias};
    variable_list results = core::once_differentiable(
        pattern.op, {saved[0], saved[1], saved[2], saved[5], saved[6], grads[0], grads[1]}, [&] {
          return gradients(
              {saved[0], saved[1], saved[2], pattern}, state.second,
              {.output = saved[3],
               .lse = saved[4],
               .grad_output = grads[0].defined() ? addressable(grads[0]) : at::zeros_like(saved[3]),
               .grad_lse = grads[1]},
              wanted);
        });
    results.resize(7);
    return results;
  }
};

}  // namespace

std::tuple<Tensor, Tensor> attend(const Operands& operands, const Prior& prior) {
  const Pattern& pattern = operands.pattern;
  TORCH_CHECK(pattern.dropout >= 0 && pattern.dropout < 1, pattern.op,
              ": dropout_p must lie in [0, 1), but is ", pattern.dropout);
  TORCH_INTERNAL_ASSERT(prior == nullptr || pattern.block_size == kTile);
  const variable_list results = Attend::apply(operands.query, operands.key, operands.value,
                                              core::if_defined(pattern.key_bias),
                                              core::if_defined(pattern.sinks), pattern, prior);
  return {results[0], results[1]};
}

}  // namespace offgrid::attention
