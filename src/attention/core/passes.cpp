#include "attention/core/passes.h"

#include <array>
#include <optional>

#include "attention/core/operands.h"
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
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seeds, int block_size, "
    "bool causal, float scale, float dropout, bool masks_queries, str op";

template <class Result, class... Args, Result (*kHost)(const Operands&, Args...)>
struct WithOperands<kHost> {
  static Result host(Args... args, const Tensor& query, const Tensor& key, const Tensor& value,
                     const OptionalTensor& mask, const OptionalTensor& seeds, int64_t block_size,
                     bool causal, double scale, double dropout, bool masks_queries,
                     std::string_view op) {
    return kHost({op, query, key, value, core::dense(mask), core::dense(seeds), block_size, causal,
                  scale, dropout, masks_queries},
                 args...);
  }

  static Result call(const Operands& in, Args... args) {
    return core::below<host>(args..., in.query, in.key, in.value, if_defined(in.mask),
                             if_defined(in.seeds), in.block_size, in.causal, in.scale, in.dropout,
                             in.masks_queries, in.op);
  }
};

// Results take their layout from the operands as they were given, which is all that a tracer knows.
Operands with_addressable_tokens(Operands operands) {
  for (Tensor* tokens : {&operands.query, &operands.key, &operands.value}) {
    *tokens = addressable(*tokens);
  }
  return operands;
}

// Dense bits, with a row for each block of `resident` and a column for each of `streamed`.
Tensor checked_bits(const Operands& in, const Tensor& bits, const Tensor& resident,
                    const Tensor& streamed) {
  const auto blocks = [&](const Tensor& tokens) {
    return kernel::ceil_div(tokens.size(2), in.block_size);
  };
  const auto own_or_shared = [&](int64_t dim) {
    return bits.size(dim) == 1 ? 1 : in.query.size(dim);
  };
  core::check_shape(
      in.op, "the layout", bits,
      {own_or_shared(0), own_or_shared(1), blocks(resident), tiles_in(blocks(streamed))},
      "[B or 1, H or 1, blocks, words]");
  core::check_same_device(in.op, "the layout", bits, "query", in.query);
  TORCH_CHECK(bits.scalar_type() == at::kInt, in.op, ": the layout must be int32, but is ",
              bits.scalar_type());
  core::keep_for_current_stream(bits);
  return bits.contiguous();
}

AttentionParams attention_params(const Operands& in, const Tensor& bits) {
  const auto stride = [&](int64_t dim) {
    return bits.size(dim) == 1 || bits.numel() == 0 ? 0 : bits.stride(dim);
  };
  return {.arithmetic = core::arithmetic_for(in.query.scalar_type()),
          .batch = in.query.size(0),
          .queries = sequence_of(in.query, in.masks_queries ? in.mask : Tensor()),
          .keys = sequence_of(in.key, in.mask),
          .q = tokens_of(in.query),
          .k = tokens_of(in.key),
          .v = tokens_of(in.value),
          .head_dim = static_cast<int>(in.query.size(3)),
          .head_dim_v = static_cast<int>(in.value.size(3)),
          .layout = {.bits = static_cast<const uint32_t*>(core::input_data(bits)),
                     .batch_stride = stride(0),
                     .head_stride = stride(1),
                     .block_size = static_cast<int>(in.block_size)},
          .mask = {.causal = in.causal,
                   .causal_offset = static_cast<int>(in.key.size(2) - in.query.size(2))},
          .score_mod = {.scale = in.scale},
          .dropout = {.seeds = static_cast<const int64_t*>(core::input_data(in.seeds)),
                      .probability = in.dropout}};
}

std::tuple<Tensor, Tensor> launch_forward(const Operands& given, const Tensor& by_query,
                                          const OptionalTensor& prior_output,
                                          const OptionalTensor& prior_lse) {
  const Tensor& query = given.query;
  core::Launch launch(given.op, query.device());
  const Tensor output = allocate_like(query, given.value.sym_size(3));
  const Tensor lse = core::allocate(query.sym_sizes().slice(0, 3),
                                    core::sum_dtype(query.scalar_type()), query.device());
  if (!query.is_meta()) {
    const Operands in = with_addressable_tokens(given);
    const Tensor bits = checked_bits(in, by_query, in.query, in.key);
    const std::array prior{core::dense(prior_lse), core::dense(prior_output)};
    launch(ForwardParams{
        attention_params(in, bits),
        InitialState{.lse = core::input_data(prior[0]), .out = core::input_data(prior[1])},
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

std::tuple<Tensor, Tensor, Tensor> launch_backward(const Operands& given, const Tensor& grad_output,
                                                   const Tensor& statistics,
                                                   const OptionalTensor& addends,
                                                   const OptionalTensor& by_query,
                                                   const OptionalTensor& by_key) {
  core::Launch launch(given.op, grad_output.device());
  const auto allocate = [](const OptionalTensor& bits, const Tensor& operand) {
    return bits.has_value() ? allocate_like(operand, operand.sym_size(3))
                            : core::allocate({0}, operand.scalar_type(), operand.device());
  };
  const std::array results{allocate(by_query, given.query), allocate(by_key, given.key),
                           allocate(by_key, given.value)};
  if (grad_output.is_meta()) {
    return {results[0], results[1], results[2]};
  }
  if (grad_output.numel() == 0) {
    return {results[0].zero_(), results[1].zero_(), results[2].zero_()};
  }
  const Operands in = with_addressable_tokens(given);
  const Tensor dout = addressable(grad_output);
  const Tensor of_queries = statistics.contiguous();
  const Tensor stacked = core::dense(addends);
  const auto gradient = [&](int which) {
    return Gradient{.tokens = tokens_of(results.at(which)),
                    .addend = stacked.defined() ? core::input_data(stacked[which]) : nullptr};
  };
  const auto params = [&](const Tensor& bits) {
    return BackwardParams{attention_params(in, bits), tokens_of(dout),
                          core::input_data(of_queries)};
  };
  if (by_query.has_value()) {
    launch(DqParams{params(checked_bits(in, *by_query, in.query, in.key)), gradient(0)});
  }
  if (by_key.has_value()) {
    launch(
        DkvParams{params(checked_bits(in, *by_key, in.key, in.query)), gradient(1), gradient(2)});
  }
  return {results[0], results[1], results[2]};
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<WithOperands<launch_forward>::host>(
      library, c10::str("_attention(Tensor by_query, Tensor? prior_output, Tensor? prior_lse, ",
                        kOperandsSchema, ") -> (Tensor, Tensor)"));
  core::define<launch_statistics>(
      library,
      "_attention_statistics(Tensor output, Tensor lse, Tensor grad_output, "
      "Tensor? grad_lse, str op) -> Tensor");
  core::define<WithOperands<launch_backward>::host>(
      library,
      c10::str("_attention_backward(Tensor grad_output, Tensor statistics, Tensor? addends, "
               "Tensor? by_query, Tensor? by_key, ",
               kOperandsSchema, ") -> (Tensor, Tensor, Tensor)"));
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

std::tuple<Tensor, Tensor> forward_pass(const Operands& operands, const Tensor& by_query,
                                        const Tensor& prior_output, const Tensor& prior_lse) {
  return WithOperands<launch_forward>::call(operands, by_query, if_defined(prior_output),
                                            if_defined(prior_lse));
}

Tensor statistics_pass(std::string_view op, const Results& results) {
  return core::below<launch_statistics>(results.output, results.lse, results.grad_output,
                                        if_defined(results.grad_lse), op);
}

std::tuple<Tensor, Tensor, Tensor> backward_pass(const Operands& operands,
                                                 const Tensor& grad_output,
                                                 const Tensor& statistics, const Tensor& addends,
                                                 const Tensor& by_query, const Tensor& by_key) {
  return WithOperands<launch_backward>::call(operands, grad_output, statistics, if_defined(addends),
                                             if_defined(by_query), if_defined(by_key));
}

}  // namespace offgrid::attention
