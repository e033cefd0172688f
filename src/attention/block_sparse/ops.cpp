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
  core::check_same_device(kBlockSparse, "the layout", bits, "query", query);
  const BlockGrid grid{
      .query_length = query.size(2), .key_length = key.size(2), .block_size = layout.block_size()};
  const auto fits = [&](int64_t dim) {
    return bits.size(dim) == 1 || bits.size(dim) == query.size(dim);
  };
  TORCH_CHECK(fits(0) && fits(1) && layout.query_blocks() == grid.query_blocks() &&
                  layout.key_blocks() == grid.key_blocks(),
              kBlockSparse, ": the layout is [", bits.size(0), ", ", bits.size(1), ", ",
              layout.query_blocks(), ", ", layout.key_blocks(), "], but ", grid.query_length,
              " queries and ", grid.key_length, " keys in blocks of ", grid.block_size, " need [",
              query.size(0), " or 1, ", query.size(1), " or 1, ", grid.query_blocks(), ", ",
              grid.key_blocks(), "]");
}

std::tuple<Tensor, Tensor> with_block_mask(const Tensor& query, const Tensor& key,
                                           const Tensor& value, const Tensor& block_mask,
                                           const std::optional<Tensor>& key_mask,
                                           int64_t block_size, bool causal,
                                           std::optional<double> scale, double dropout_p) {
  return block_sparse_attention(
      query, key, value, attention::layout_of_mask(kBlockSparse, block_mask, block_size),
      {.key_mask = key_mask, .causal = causal, .scale = scale, .dropout_p = dropout_p});
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define_composite(
      library,
      "block_sparse_attention(Tensor query, Tensor key, Tensor value, Tensor block_mask, "
      "Tensor? key_mask=None, int block_size=32, bool causal=False, float? scale=None, "
      "float dropout_p=0.0) -> (Tensor, Tensor)",
      with_block_mask);
}

}  // namespace

std::tuple<Tensor, Tensor> block_sparse_attention(const Tensor& query, const Tensor& key,
                                                  const Tensor& value, const BlockLayout& layout,
                                                  const AttentionOptions& options) {
  check_operand(kBlockSparse, "query", query, {-1, -1, -1, -1}, "[B, H, Lq, D]", query);
  check_operand(kBlockSparse, "key", key, {query.size(0), -1, -1, query.size(3)}, "[B, Hkv, Lk, D]",
                query);
  check_operand(kBlockSparse, "value", value, {key.size(0), key.size(1), key.size(2), -1},
                "[B, Hkv, Lk, Dv]", query);
  TORCH_CHECK(key.size(1) > 0 ? query.size(1) % key.size(1) == 0 : query.size(1) == 0, kBlockSparse,
              ": the ", query.size(1), " heads of query must be a multiple of the ", key.size(1),
              " of key");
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
