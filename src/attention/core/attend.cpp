#include "attention/core/attend.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <optional>

#include <ATen/ops/zeros_like.h>

#include "attention/core/operands.h"
#include "attention/layout/layout.h"
#include "core/checks.h"
#include "core/op.h"
#include "core/precision.h"
#include "core/saved.h"

namespace offgrid::attention {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;

// What the forward pass saves.
struct Operands {
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor mask;
  Tensor seeds;
  Tensor output;
  Tensor lse;

  // `bits` has a row for each resident block.
  [[nodiscard]] AttentionParams params(const Pattern& pattern, const Tensor& bits) const {
    core::keep_for_current_stream(bits);
    const auto stride = [&](int64_t dim) {
      return bits.size(dim) == 1 || bits.numel() == 0 ? 0 : bits.stride(dim);
    };
    return {.arithmetic = core::arithmetic_for(query.scalar_type()),
            .batch = query.size(0),
            .queries = sequence_of(query, query_mask(pattern)),
            .keys = sequence_of(key, mask),
            .q = tokens_of(query),
            .k = tokens_of(key),
            .v = tokens_of(value),
            .head_dim = static_cast<int>(query.size(3)),
            .head_dim_v = static_cast<int>(value.size(3)),
            .layout = {.bits = static_cast<const uint32_t*>(core::input_data(bits)),
                       .batch_stride = stride(0),
                       .head_stride = stride(1),
                       .block_size = static_cast<int>(pattern.block_size)},
            .mask = {.causal = pattern.causal,
                     .causal_offset = static_cast<int>(key.size(2) - query.size(2))},
            .score_mod = {.scale = pattern.scale},
            .dropout = {.seeds = static_cast<const int64_t*>(core::input_data(seeds)),
                        .probability = pattern.dropout}};
  }

  [[nodiscard]] Tensor query_mask(const Pattern& pattern) const {
    return pattern.masks_queries ? mask : Tensor();
  }
};

// `grad_lse` is dense, or undefined.
StatisticsParams statistics_params(const Operands& saved, const Tensor& grad_output,
                                   const Tensor& grad_lse, const Tensor& statistics) {
  const Tensor& output = saved.output;
  return {.dtype = core::kernel_dtype(output.scalar_type()),
          .batch = output.size(0),
          .heads = static_cast<int>(output.size(1)),
          .length = static_cast<int>(output.size(2)),
          .head_dim_v = static_cast<int>(output.size(3)),
          .out = tokens_of(output),
          .dout = tokens_of(grad_output),
          .lse = core::input_data(saved.lse),
          .dlse = core::input_data(grad_lse),
          .statistics = core::output_data(statistics)};
}

variable_list gradients(const Pattern& pattern, const Operands& saved, const variable_list& grads,
                        bool for_query, bool for_keys) {
  if (saved.output.numel() == 0) {
    return {at::zeros_like(saved.query), at::zeros_like(saved.key), at::zeros_like(saved.value)};
  }
  core::Launch launch(pattern.op, saved.query.device());
  const Tensor grad_output =
      grads[0].defined() ? addressable(grads[0]) : at::zeros_like(saved.output);
  const Tensor grad_lse = core::dense(grads[1]);
  const Tensor statistics =
      core::allocate({saved.lse.size(0), saved.lse.size(1), tiles_in(saved.lse.size(2)) * kTile, 2},
                     saved.lse.scalar_type(), saved.lse.device());
  const StatisticsParams first_pass = statistics_params(saved, grad_output, grad_lse, statistics);
  Tensor addends;
  if (pattern.initial != nullptr) {
    addends = pattern.initial->gradients(first_pass, grad_output, saved.query_mask(pattern));
  } else {
    launch(first_pass);
  }
  variable_list results(3);
  const auto gradient = [&](int which, const Tensor& operand) {
    results[which] = allocate_like(operand, operand.size(3));
    return Gradient{.tokens = tokens_of(results[which]),
                    .addend = addends.defined() ? core::input_data(addends[which]) : nullptr};
  };
  const auto params = [&](const Tensor& bits) {
    return BackwardParams{saved.params(pattern, bits), tokens_of(grad_output),
                          core::input_data(statistics)};
  };
  if (for_query) {
    launch(DqParams{params(pattern.by_query), gradient(0, saved.query)});
  }
  if (for_keys) {
    const Tensor by_key =
        pattern.by_key.defined()
            ? pattern.by_key
            : transposed_bits(pattern.op, pattern.by_query,
                              kernel::ceil_div(saved.key.size(2), pattern.block_size));
    launch(DkvParams{params(by_key), gradient(1, saved.key), gradient(2, saved.value)});
  }
  return results;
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
    core::Launch launch(pattern.op, query.device());
    // Drawn on the device, so that each replay of a CUDA graph draws anew.
    const Operands own{.query = query,
                       .key = key,
                       .value = value,
                       .mask = mask.value_or(Tensor()),
                       .seeds = pattern.dropout > 0
                                    ? core::allocate({2}, at::kLong, query.device()).random_()
                                    : Tensor(),
                       .output = allocate_like(query, value.size(3)),
                       .lse = core::allocate(query.sizes().slice(0, 3),
                                             core::sum_dtype(query.scalar_type()), query.device())};
    launch(ForwardParams{own.params(pattern, pattern.by_query),
                         pattern.initial != nullptr ? pattern.initial->state() : InitialState{},
                         tokens_of(own.output), core::output_data(own.lse)});
    context->save_for_backward({query, key, value, own.mask, own.seeds, own.output, own.lse});
    context->set_materialize_grads(false);
    core::Saved<Pattern>::put(context, pattern);
    return {own.output, own.lse};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Pattern& pattern = core::Saved<Pattern>::get(context);
    const variable_list saved = context->get_saved_variables();
    const bool is_recorded = at::GradMode::is_enabled();
    const std::function compute = [&] {
      return gradients(pattern,
                       {.query = saved[0],
                        .key = saved[1],
                        .value = saved[2],
                        .mask = saved[3],
                        .seeds = saved[4],
                        .output = saved[5],
                        .lse = saved[6]},
                       grads, is_recorded || context->needs_input_grad(0),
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
