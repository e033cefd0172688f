#include "attention/core/attend.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <limits>
#include <optional>

#include <ATen/ops/randint.h>
#include <ATen/ops/zeros_like.h>

#include "attention/core/operands.h"
#include "attention/layout/layout.h"
#include "core/checks.h"
#include "core/op.h"
#include "core/saved.h"

namespace offgrid::attention {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;

// `tensors` begin with the query, key, value, mask and seeds.
Operands operands_of(const Pattern& pattern, const variable_list& tensors) {
  return {.op = pattern.op,
          .query = tensors[0],
          .key = tensors[1],
          .value = tensors[2],
          .mask = tensors[3],
          .seeds = tensors[4],
          .block_size = pattern.block_size,
          .causal = pattern.causal,
          .scale = pattern.scale,
          .dropout = pattern.dropout,
          .masks_queries = pattern.masks_queries};
}

// `saved` go on with the output and lse.
variable_list gradients(const Pattern& pattern, const variable_list& saved,
                        const variable_list& grads, bool for_query, bool for_keys) {
  const Operands operands = operands_of(pattern, saved);
  const Results results{
      .output = saved[5],
      .lse = saved[6],
      .grad_output = grads[0].defined() ? addressable(grads[0]) : at::zeros_like(saved[5]),
      .grad_lse = grads[1]};
  const auto [statistics, addends] =
      pattern.initial != nullptr
          ? pattern.initial->gradients(results, pattern.masks_queries ? operands.mask : Tensor())
          : std::tuple(statistics_pass(pattern.op, results), Tensor());
  Tensor by_key;
  if (for_keys) {
    by_key = pattern.by_key.defined()
                 ? pattern.by_key
                 : transposed_bits(pattern.op, pattern.by_query,
                                   core::ceil_div(operands.key.sym_size(2), pattern.block_size));
  }
  const auto [dq, dk, dv] = backward_pass(operands, results.grad_output, statistics, addends,
                                          for_query ? pattern.by_query : Tensor(), by_key);
  return {for_query ? dq : Tensor(), for_keys ? dk : Tensor(), for_keys ? dv : Tensor()};
}

// Ties the gradients to what they were computed from, so that differentiating them throws.
struct Final : core::Function<Final> {
  static variable_list forward(AutogradContext* context, at::TensorList /*sources*/,
                               std::string_view op, const std::function<variable_list()>& compute) {
    context->saved_data["op"] = std::string(op);
    return compute();
  }

  static variable_list backward(AutogradContext* context, const variable_list& /*grads*/) {
    TORCH_CHECK(false, context->saved_data["op"].toStringRef(), ": has no second derivative");
  }
};

struct Attend : core::Function<Attend> {
  static variable_list forward(AutogradContext* context, const Tensor& query, const Tensor& key,
                               const Tensor& value, const std::optional<Tensor>& mask,
                               const Pattern& pattern) {
    // Drawn on the device, so that each replay of a CUDA graph draws anew.
    const Tensor seeds = pattern.dropout > 0 ? at::randint(std::numeric_limits<int64_t>::max(), {2},
                                                           query.options().dtype(at::kLong))
                                             : Tensor();
    variable_list tensors{query, key, value, mask.value_or(Tensor()), seeds};
    const PriorAttention* prior = pattern.initial.get();
    const auto [output, lse] = forward_pass(operands_of(pattern, tensors), pattern.by_query,
                                            prior != nullptr ? prior->output() : Tensor(),
                                            prior != nullptr ? prior->lse() : Tensor());
    tensors.insert(tensors.end(), {output, lse});
    context->save_for_backward(std::move(tensors));
    context->set_materialize_grads(false);
    core::Saved<Pattern>::put(context, pattern);
    return {output, lse};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Pattern& pattern = core::Saved<Pattern>::get(context);
    const variable_list saved = context->get_saved_variables();
    const bool is_recorded = at::GradMode::is_enabled();
    const std::function compute = [&] {
      return gradients(pattern, saved, grads, is_recorded || context->needs_input_grad(0),
                       is_recorded || context->needs_input_grad(1) || context->needs_input_grad(2));
    };
    variable_list sources{saved[0], saved[1], saved[2]};
    std::ranges::copy_if(grads, std::back_inserter(sources), &Tensor::defined);
    variable_list results =
        is_recorded ? Final::apply(at::TensorList(sources), pattern.op, compute) : compute();
    results.resize(5);
    return results;
  }
};

}  // namespace

std::tuple<Tensor, Tensor> attend(const Tensor& query, const Tensor& key, const Tensor& value,
                                  const Tensor& mask, const Pattern& pattern) {
  TORCH_CHECK(pattern.dropout >= 0 && pattern.dropout < 1, pattern.op,
              ": dropout_p must lie in [0, 1), but is ", pattern.dropout);
  TORCH_INTERNAL_ASSERT(pattern.initial == nullptr || pattern.block_size == kTile);
  const variable_list results = Attend::apply(query, key, value, core::if_defined(mask), pattern);
  return {results[0], results[1]};
}

}  // namespace offgrid::attention
