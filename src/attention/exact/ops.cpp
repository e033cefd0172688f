// Attention with exact masks, with or without a layout, and its schemas.
#include "attention/core/attend.h"
#include "attention/core/operands.h"
#include "attention/exact/options.h"
#include "attention/layout/layout.h"
#include "core/op.h"

namespace offgrid::attention {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

constexpr std::string_view kExact = "exact_attention";
constexpr std::string_view kBlockSparse = "block_sparse_attention";

std::tuple<Tensor, Tensor> attend_exactly(std::string_view op, const Tensor& query,
                                          const Tensor& key, const Tensor& value,
                                          const std::optional<ops::BlockLayout>& layout,
                                          const ops::AttentionOptions& options) {
  check_operands(op, query, key, value);
  Pattern pattern = pattern_of(op, options, query, key);
  if (layout.has_value()) {
    add_layout(pattern, *layout, query, key);
  }
  const auto [output, lse] = attend({prepared(query), prepared(key), prepared(value), pattern});
  return {unpadded(output, value), lse};
}

ops::BlockLayout layout_of(const Tensor& block_mask, int64_t block_size) {
  return layout_of_mask(kBlockSparse, block_mask, block_size);
}

ops::BlockLayout layout_of(at::TensorList bits, int64_t block_size) {
  TORCH_CHECK(bits.size() == 2 && bits[0].dim() == 4 && bits[1].dim() == 4, kBlockSparse,
              ": a layout is the 2 tensors of block_layout or mra2_layout");
  return {kBlockSparse, bits[0], bits[1], block_size};
}

// `Blocks` is a mask or a layout.
template <class Blocks>
std::tuple<Tensor, Tensor> block_sparse_by_name(const Tensor& query, const Tensor& key,
                                                const Tensor& value, Blocks blocks,
                                                const OptionalTensor& key_mask, int64_t block_size,
                                                bool causal, std::optional<double> scale,
                                                double dropout_p) {
  return attend_exactly(
      kBlockSparse, query, key, value, layout_of(blocks, block_size),
      {.key_mask = key_mask, .causal = causal, .scale = scale, .dropout_p = dropout_p});
}

std::tuple<Tensor, Tensor> exact_by_name(
    const Tensor& query, const Tensor& key, const Tensor& value, bool causal, int64_t window_left,
    int64_t window_right, int64_t first_tokens, std::optional<double> scale, double softcap,
    double dropout_p, const OptionalTensor& key_bias, const OptionalTensor& sinks,
    const OptionalTensor& cu_seqlens_q, const OptionalTensor& cu_seqlens_k,
    const OptionalTensor& key_range, const OptionalTensor& key_mask,
    const OptionalTensor& alibi_slopes, const OptionalTensor& block_mask, int64_t block_size) {
  return attend_exactly(kExact, query, key, value,
                        block_mask.has_value()
                            ? std::optional(layout_of_mask(kExact, *block_mask, block_size))
                            : std::nullopt,
                        {.key_mask = key_mask,
                         .causal = causal,
                         .scale = scale,
                         .dropout_p = dropout_p,
                         .window_left = window_left,
                         .window_right = window_right,
                         .first_tokens = first_tokens,
                         .cu_seqlens_q = cu_seqlens_q,
                         .cu_seqlens_k = cu_seqlens_k,
                         .key_range = key_range,
                         .softcap = softcap,
                         .alibi_slopes = alibi_slopes,
                         .key_bias = key_bias,
                         .sinks = sinks});
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  const std::string_view operands = "(Tensor query, Tensor key, Tensor value, ";
  const std::string_view options =
      ", Tensor? key_mask=None, int block_size=32, bool causal=False, float? scale=None, "
      "float dropout_p=0.0) -> (Tensor, Tensor)";
  core::define_composite(library, c10::str(kBlockSparse, operands, "Tensor block_mask", options),
                         block_sparse_by_name<const Tensor&>);
  core::define_composite(library,
                         c10::str(kBlockSparse, ".plan", operands, "Tensor[] layout", options),
                         block_sparse_by_name<at::TensorList>);
  core::define_composite(
      library,
      c10::str(kExact, operands,
               "bool causal=False, int window_left=-1, int window_right=-1, int first_tokens=0, "
               "float? scale=None, float softcap=0.0, float dropout_p=0.0, Tensor? key_bias=None, "
               "Tensor? sinks=None, Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, "
               "Tensor? key_range=None, Tensor? key_mask=None, Tensor? alibi_slopes=None, "
               "Tensor? block_mask=None, int block_size=32) -> (Tensor, Tensor)"),
      exact_by_name);
}

}  // namespace
}  // namespace offgrid::attention

namespace offgrid::ops {

using at::Tensor;

AttentionResult exact_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                const AttentionOptions& options) {
  auto [output, lse] =
      attention::attend_exactly(attention::kExact, query, key, value, std::nullopt, options);
  return {.output = std::move(output), .lse = std::move(lse)};
}

std::tuple<Tensor, Tensor> block_sparse_attention(const Tensor& query, const Tensor& key,
                                                  const Tensor& value, const BlockLayout& layout,
                                                  const AttentionOptions& options) {
  return attention::attend_exactly(attention::kBlockSparse, query, key, value, layout, options);
}

}  // namespace offgrid::ops
