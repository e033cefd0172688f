// Block-sparse attention: its checks and its schema.
#include <cmath>

#include "offgrid/ops/attention.h"

#include "attention/core/attend.h"
#include "attention/core/operands.h"
#include "attention/layout/layout.h"
#include "core/checks.h"
#include "core/op.h"

namespace offgrid::ops {
namespace {

using at::Tensor;
using attention::check_operand;
using attention::default_scale;
using attention::prepared;
using attention::unpadded;

constexpr std::string_view kBlockSparse = "block_sparse_attention";

void check_layout(const BlockLayout& layout, const Tensor& query, const Tensor& key) {
  const Tensor& bits = layout.by_query();
  const Tensor& turned = layout.by_key();
  core::check_same_device(kBlockSparse, "the layout", bits, "query", query);
  const SymInt query_blocks = core::ceil_div(query.sym_size(2), layout.block_size());
  const SymInt key_blocks = core::ceil_div(key.sym_size(2), layout.block_size());
  const auto fits = [&](int64_t dim) {
    return core::known_equal(bits.sym_size(dim), 1) ||
           core::agree(bits.sym_size(dim), query.sym_size(dim));
  };
  TORCH_CHECK(fits(0) && fits(1) && core::agree(bits.sym_size(2), query_blocks) &&
                  core::agree(turned.sym_size(2), key_blocks),
              kBlockSparse, ": the layout is [", bits.sym_size(0), ", ", bits.sym_size(1), ", ",
              bits.sym_size(2), ", ", turned.sym_size(2), "], but ", query.sym_size(2),
              " queries and ", key.sym_size(2), " keys in blocks of ", layout.block_size(),
              " need [", query.sym_size(0), " or 1, ", query.sym_size(1), " or 1, ", query_blocks,
              ", ", key_blocks, "]");
}

BlockLayout layout_of(const Tensor& block_mask, int64_t block_size) {
  return attention::layout_of_mask(kBlockSparse, block_mask, block_size);
}

BlockLayout layout_of(at::TensorList bits, int64_t block_size) {
  TORCH_CHECK(bits.size() == 2 && bits[0].dim() == 4 && bits[1].dim() == 4, kBlockSparse,
              ": a layout is the 2 tensors of block_layout or mra2_layout");
  return {kBlockSparse, bits[0], bits[1], block_size};
}

// `Blocks` is a mask or a layout.
template <class Blocks>
std::tuple<Tensor, Tensor> attend_by_name(const Tensor& query, const Tensor& key,
                                          const Tensor& value, Blocks blocks,
                                          const std::optional<Tensor>& key_mask, int64_t block_size,
                                          bool causal, std::optional<double> scale,
                                          double dropout_p) {
  return block_sparse_attention(
      query, key, value, layout_of(blocks, block_size),
      {.key_mask = key_mask, .causal = causal, .scale = scale, .dropout_p = dropout_p});
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  const std::string_view operands = "(Tensor query, Tensor key, Tensor value, ";
  const std::string_view options =
      ", Tensor? key_mask=None, int block_size=32, bool causal=False, float? scale=None, "
      "float dropout_p=0.0) -> (Tensor, Tensor)";
  core::define_composite(library, c10::str(kBlockSparse, operands, "Tensor block_mask", options),
                         attend_by_name<const Tensor&>);
  core::define_composite(library,
                         c10::str(kBlockSparse, ".plan", operands, "Tensor[] layout", options),
                         attend_by_name<at::TensorList>);
}

}  // namespace

std::tuple<Tensor, Tensor> block_sparse_attention(const Tensor& query, const Tensor& key,
                                                  const Tensor& value, const BlockLayout& layout,
                                                  const AttentionOptions& options) {
  check_operand(kBlockSparse, "query", query, {-1, -1, -1, -1}, "[B, H, Lq, D]", query);
  check_operand(kBlockSparse, "key", key, {query.sym_size(0), -1, -1, query.sym_size(3)},
                "[B, Hkv, Lk, D]", query);
  check_operand(kBlockSparse, "value", value,
                {key.sym_size(0), key.sym_size(1), key.sym_size(2), -1}, "[B, Hkv, Lk, Dv]", query);
  TORCH_CHECK(
      core::agree(core::known_equal(key.sym_size(1), 0) ? query.sym_size(1)
                                                        : query.sym_size(1) % key.sym_size(1),
                  0),
      kBlockSparse, ": the ", query.sym_size(1), " heads of query must be a multiple of the ",
      key.sym_size(1), " of key");
  check_layout(layout, query, key);
  const double scale = options.scale.value_or(default_scale(query));
  TORCH_CHECK(std::isfinite(scale), kBlockSparse, ": scale must be finite, but is ", scale);
  const auto [output, lse] =
      attention::attend(prepared(query), prepared(key), prepared(value),
                        attention::token_mask(kBlockSparse, "key_mask", options.key_mask, key),
                        {.op = kBlockSparse,
                         .by_query = layout.by_query(),
                         .by_key = layout.by_key(),
                         .block_size = layout.block_size(),
                         .causal = options.causal,
                         .scale = scale,
                         .dropout = options.dropout_p});
  return {unpadded(output, value), lse};
}

}  // namespace offgrid::ops
