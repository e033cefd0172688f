#include "attention/core/passes.h"

#include <array>
#include <optional>

#include <ATen/ops/zeros.h>

#include "attention/core/operands.h"
#include "attention/core/sorted_entries.h"
#include "core/checks.h"
#include "core/op.h"
#include "core/precision.h"

namespace offgrid::attention {
namespace {

using at::Tensor;
using core::if_defined;
using OptionalTensor = std::optional<Tensor>;

// Lets `kHost`, which takes Operands first, be a primitive whose schema ends in kOperandsSchema.
template <auto kHost>
struct WithOperands;

constexpr std::string_view kOperandsSchema =
    "Tensor query, Tensor key, Tensor value, Tensor?[] tensors, SymInt[] numbers, float scale, "
    "float softcap, float dropout, str op";

template <class Result, class... Args, Result (*kHost)(const Operands&, Args...)>
struct WithOperands<kHost> {
  static Result host(Args... args, const Tensor& query, const Tensor& key, const Tensor& value,
                     const c10::List<OptionalTensor>& tensors, core::SizesRef numbers, double scale,
                     double softcap, double dropout, std::string_view op) {
    TORCH_CHECK(
        tensors.size() == kPatternTensors.size() && numbers.size() >= kPatternNumbers.size(), op,
        ": the model was exported with another version of offgrid; export it again");
    Pattern pattern{.op = op, .scale = scale, .softcap = softcap, .dropout = dropout};
    for (size_t i = 0; i < kPatternTensors.size(); ++i) {
      pattern.*kPatternTensors.at(i) = core::dense(tensors.get(i));
    }
    for (size_t i = 0; i < kPatternNumbers.size(); ++i) {
      pattern.*kPatternNumbers.at(i) = core::fixed(numbers[i]);
    }
    pattern.axes.assign(numbers.begin() + kPatternNumbers.size(), numbers.end());
    return kHost({query, key, value, std::move(pattern)}, args...);
  }

  static Result call(const Operands& in, Args... args) {
    const Pattern& pattern = in.pattern;
    const c10::List<OptionalTensor> tensors;  // a handle, so it can still grow
    tensors.reserve(kPatternTensors.size());
    for (const auto member : kPatternTensors) {
      tensors.push_back(if_defined(pattern.*member));
    }
    core::Sizes numbers;
    for (const auto member : kPatternNumbers) {
      numbers.emplace_back(pattern.*member);
    }
    numbers.append(pattern.axes);
    return core::below<host>(args..., in.query, in.key, in.value, tensors, numbers, pattern.scale,
                             pattern.softcap, pattern.dropout, pattern.op);
  }
};

// Results take their layout from the operands as they were given, which is all that a tracer knows.
Operands with_addressable_tokens(Operands operands) {
  for (Tensor* tokens : {&operands.query, &operands.key, &operands.value}) {
    *tokens = addressable(*tokens);
  }
  return operands;
}

template <class Params>
void launch_pass(core::Launch& launch, const Operands& in, const Params& params) {
  if (params.pattern == PatternKind::kLists) {
    launch_selected(launch, in, params);
  } else {
    launch(params);
  }
}

std::tuple<Tensor, Tensor> launch_forward(const Operands& given, const OptionalTensor& prior_output,
                                          const OptionalTensor& prior_lse) {
  const Tensor& query = given.query;
  core::Launch launch(given.pattern.op, query.device());
  const Tensor output = allocate_like(query, given.value.sym_size(3));
  const Tensor lse = core::allocate(query.sym_sizes().slice(0, 3),
                                    core::sum_dtype(query.scalar_type()), query.device());
  if (core::has_values(query)) {
    const Operands in = with_addressable_tokens(given);
    const std::array prior{core::dense(prior_lse), core::dense(prior_output)};
    launch_pass(launch, in,
                ForwardParams{attention_params(in, Pass::kForward),
                              InitialState{.lse = core::input_data(prior[0]),
                                           .out = core::input_data(prior[1])},
                              tokens_of(output), core::output_data(lse)});
  }
  return {output, lse};
}

Tensor launch_statistics(const Tensor& output, const Tensor& lse, const Tensor& grad_output,
                         const OptionalTensor& grad_lse, std::string_view op) {
  const Results results =
      Results{output, lse, grad_output, grad_lse.value_or(Tensor())}.for_kernels();
  core::Launch launch(op, output.device());
  Tensor statistics = results.allocate_statistics();
  if (core::has_values(output)) {
    launch(results.params(statistics));
  }
  return statistics;
}

// DkvParams::query_hulls, or undefined.
Tensor query_hulls(core::Launch& launch, const Tensor& key_range, const AttentionParams& params) {
  if (!key_range.defined()) {
    return {};
  }
  Tensor hulls = at::zeros({key_range.size(0), tiles_in(params.keys.length), 2},
                           key_range.options().dtype(at::kInt));
  hulls.select(2, 0).fill_(params.queries.length);
  launch(QueryHullParams{.mask = params.mask,
                         .batch = key_range.size(0),
                         .queries = params.queries.length,
                         .keys = params.keys.length,
                         .hulls = core::output_as<Interval>(hulls)});
  return hulls;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> launch_backward(
    const Operands& given, const Tensor& grad_output, const Tensor& statistics,
    const OptionalTensor& addends, bool for_query, bool for_keys, bool for_bias) {
  const at::Device device = grad_output.device();
  core::Launch launch(given.pattern.op, device);
  const auto allocate = [&](bool is_wanted, const Tensor& operand) {
    return is_wanted ? allocate_like(operand, operand.sym_size(3))
                     : core::allocate({0}, operand.scalar_type(), device);
  };
  const std::array results{allocate(for_query, given.query), allocate(for_keys, given.key),
                           allocate(for_keys, given.value)};
  const Tensor of_bias = core::allocate(
      for_bias
          ? core::Sizes{given.query.sym_size(0), given.query.sym_size(1), given.key.sym_size(2)}
          : core::Sizes{SymInt(0)},
      statistics.scalar_type(), device);
  if (grad_output.is_meta()) {
    return {results[0], results[1], results[2], of_bias};
  }
  if (for_bias) {
    of_bias.zero_();
  }
  if (grad_output.numel() == 0 || given.key.numel() == 0) {
    return {results[0].zero_(), results[1].zero_(), results[2].zero_(), of_bias};
  }
  const Operands in = with_addressable_tokens(given);
  const Tensor dout = addressable(grad_output);
  const Tensor of_queries = statistics.contiguous();
  const Tensor stacked = core::dense(addends);
  const auto gradient = [&](int which) {
    return Gradient{.tokens = tokens_of(results.at(which)),
                    .addend = stacked.defined() ? core::input_data(stacked[which]) : nullptr};
  };
  const auto params = [&](Pass pass) {
    return BackwardParams{attention_params(in, pass), tokens_of(dout),
                          core::input_data(of_queries)};
  };
  if (for_query) {
    launch_pass(launch, in, DqParams{params(Pass::kDq), gradient(0)});
  }
  if (for_keys) {
    const BackwardParams shared = params(Pass::kDkv);
    const Tensor hulls = query_hulls(launch, in.pattern.key_range, shared);
    launch_pass(
        launch, in,
        DkvParams{shared, gradient(1), gradient(2), for_bias ? core::output_data(of_bias) : nullptr,
                  static_cast<const Interval*>(core::input_data(hulls)),
                  /*follows_dq=*/for_query && !hulls.defined()});
  }
  return {results[0], results[1], results[2], of_bias};
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<WithOperands<launch_forward>::host>(
      library, c10::str("_attention(Tensor? prior_output, Tensor? prior_lse, ", kOperandsSchema,
                        ") -> (Tensor, Tensor)"));
  core::define<launch_statistics>(
      library,
      "_attention_statistics(Tensor output, Tensor lse, Tensor grad_output, "
      "Tensor? grad_lse, str op) -> Tensor");
  core::define<WithOperands<launch_backward>::host>(
      library,
      c10::str("_attention_backward(Tensor grad_output, Tensor statistics, Tensor? addends, "
               "bool for_query, bool for_keys, bool for_bias, ",
               kOperandsSchema, ") -> (Tensor, Tensor, Tensor, Tensor)"));
}

}  // namespace

Results Results::for_kernels() const {
  return {addressable(output), core::dense(lse), addressable(grad_output), core::dense(grad_lse)};
}

Tensor Results::allocate_statistics() const {
  return core::allocate(
      {lse.sym_size(0), lse.sym_size(1), core::ceil_div(lse.sym_size(2), kTile) * kTile, 2},
      lse.scalar_type(), lse.device());
}

StatisticsParams Results::params(const Tensor& statistics) const {
  return {.dtype = core::kernel_dtype(output.scalar_type()),
          .batch = output.size(0),
          .heads = static_cast<int>(output.size(1)),
          .length = static_cast<int>(output.size(2)),
          .head_dim_v = static_cast<int>(output.size(3)),
          .out = tokens_of(output),
          .dout = tokens_of(grad_output),
          .lse = core::input_data(lse),
          .dlse = core::input_data(grad_lse),
          .statistics = core::output_data(statistics)};
}

std::tuple<Tensor, Tensor> forward_pass(const Operands& operands, const Tensor& prior_output,
                                        const Tensor& prior_lse) {
  return WithOperands<launch_forward>::call(operands, if_defined(prior_output),
                                            if_defined(prior_lse));
}

Tensor statistics_pass(std::string_view op, const Results& results) {
  return core::below<launch_statistics>(results.output, results.lse, results.grad_output,
                                        if_defined(results.grad_lse), op);
}

Gradients backward_pass(const Operands& operands, const Tensor& grad_output,
                        const Tensor& statistics, const Tensor& addends, Wanted wanted) {
  auto [query, key, value, key_bias] =
      WithOperands<launch_backward>::call(operands, grad_output, statistics, if_defined(addends),
                                          wanted.query, wanted.keys, wanted.key_bias);
  return {std::move(query), std::move(key), std::move(value), std::move(key_bias)};
}

}  // namespace offgrid::attention
