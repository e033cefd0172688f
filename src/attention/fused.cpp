#include "attention/fused.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <optional>

#include <ATen/ops/zeros_like.h>

#include "attention/layout.h"
#include "attention/operands.h"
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

  [[nodiscard]] AttentionParams params(const Pattern& pattern, Pass pass, const Tensor& bits,
                                       const Tensor& grad_output = {}) const {
    core::keep_for_current_stream(bits);
    return {.pass = pass,
            .arithmetic = core::arithmetic_for(query.scalar_type()),
            .batch = query.size(0),
            .queries = side_of(query, grad_output, pattern.masks_queries ? mask : Tensor()),
            .keys = side_of(key, value, mask),
            .depth = static_cast<int>(query.size(3)),
            .value_depth = static_cast<int>(value.size(3)),
            .block_size = static_cast<int>(pattern.block_size),
            .causal = pattern.causal,
            .scale = pattern.scale,
            .bits = static_cast<const uint32_t*>(core::input_data(bits)),
            .bits_batch_stride = bits.size(0) == 1 || bits.numel() == 0 ? 0 : bits.stride(0),
            .bits_head_stride = bits.size(1) == 1 || bits.numel() == 0 ? 0 : bits.stride(1),
            .seeds = static_cast<const int64_t*>(core::input_data(seeds)),
            .dropout = pattern.dropout};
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
          .features = static_cast<int>(output.size(3)),
          .output = tokens_of(output),
          .grad_output = tokens_of(grad_output),
          .lse = core::input_data(saved.lse),
          .grad_lse = core::input_data(grad_lse),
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
  Tensor per_tile;
  if (pattern.coarse != nullptr) {
    per_tile = pattern.coarse->gradients(first_pass, grad_output, saved.mask);
  } else {
    launch(first_pass);
  }
  variable_list results(3);
  const auto target = [&](int which, const Tensor& operand) {
    results[which] = allocate_like(operand, operand.size(3));
    return Target{.tokens = tokens_of(results[which]),
                  .per_tile = per_tile.defined() ? core::input_data(per_tile[which]) : nullptr};
  };
  if (for_query) {
    AttentionParams params =
        saved.params(pattern, Pass::kQueryGradient, pattern.by_query, grad_output);
    params.statistics = core::input_data(statistics);
    params.first = target(0, saved.query);
    launch(params);
  }
  if (for_keys) {
    const Tensor by_key =
        pattern.by_key.defined()
            ? pattern.by_key
            : transposed_bits(pattern.op, pattern.by_query,
                              kernel::ceil_div(saved.key.size(2), pattern.block_size));
    AttentionParams params = saved.params(pattern, Pass::kKeyGradient, by_key, grad_output);
    params.statistics = core::input_data(statistics);
    params.first = target(1, saved.key);
    params.second = target(2, saved.value);
    launch(params);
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
    AttentionParams params = own.params(pattern, Pass::kForward, pattern.by_query);
    params.lse = core::output_data(own.lse);
    params.second.tokens = tokens_of(own.output);
    if (pattern.coarse != nullptr) {
      params.initial_lse = core::input_data(pattern.coarse->lse);
      params.second.per_tile = core::input_data(pattern.coarse->output);
    }
    launch(params);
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
  const variable_list results = Attend::apply(query, key, value, core::if_defined(mask), pattern);
  return {results[0], results[1]};
}

}  // namespace offgrid::attention
