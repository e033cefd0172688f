// The public attention ops: their checks and schemas.
#include <cmath>
#include <memory>

#include "offgrid/ops/attention.h"

#include "attention/fused.h"
#include "attention/layout.h"
#include "attention/operands.h"
#include "core/checks.h"
#include "core/op.h"

namespace offgrid::ops {
namespace {

using at::Tensor;
using attention::check_operand;
using attention::prepared;

constexpr std::string_view kBlockSparse = "block_sparse_attention";

double usual_scale(const Tensor& query) {
  return 1 / std::sqrt(static_cast<double>(query.size(3)));
}

// Without the features that `prepared` added.
Tensor unpadded(const Tensor& output, const Tensor& value) {
  return output.size(3) == value.size(3) ? output : output.narrow(3, 0, value.size(3));
}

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

attention::Budget checked_budget(std::string_view op, const Tensor& query, const Tensor& key,
                                 const attention::Budget& budget) {
  constexpr int64_t kMaxTokens = int64_t{1} << 20;
  check_operand(op, "query", query, {-1, -1, -1, -1}, "[B, H, L, D]", query);
  check_operand(op, "key", key, query.sizes(), "[B, H, L, D]", query);
  TORCH_CHECK(query.size(2) <= kMaxTokens, op, ": there are ", query.size(2),
              " tokens, and the limit is ", kMaxTokens);
  core::check_not_negative(op, "num_blocks", budget.pairs);
  core::check_not_negative(op, "initial_prior_first_n_blocks", budget.first_blocks);
  core::check_not_negative(op, "initial_prior_diagonal_n_blocks", budget.diagonal_blocks);
  return budget;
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
  core::define_composite(
      library,
      "mra2_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, int num_blocks, "
      "str approx_mode, int initial_prior_first_n_blocks=0, "
      "int initial_prior_diagonal_n_blocks=0, float dropout_p=0.0) -> Tensor",
      mra2_attention);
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
  const double scale = options.scale.value_or(usual_scale(query));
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

Tensor mra2_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                      const std::optional<Tensor>& mask, int64_t num_blocks,
                      std::string_view approx_mode, int64_t initial_prior_first_n_blocks,
                      int64_t initial_prior_diagonal_n_blocks, double dropout_p) {
  constexpr std::string_view kOp = "mra2_attention";
  const attention::Budget budget =
      checked_budget(kOp, query, key,
                     {.pairs = num_blocks,
                      .first_blocks = initial_prior_first_n_blocks,
                      .diagonal_blocks = initial_prior_diagonal_n_blocks});
  check_operand(kOp, "value", value, query.sizes(), "[B, H, L, D]", query);
  const bool is_full = approx_mode == "full";
  TORCH_CHECK(is_full || approx_mode == "sparse", kOp,
              ": approx_mode must be full or sparse, but is '", approx_mode, "'");
  const Tensor real = attention::token_mask(kOp, "mask", mask, query);
  const Tensor queries = prepared(query);
  const Tensor keys = prepared(key);
  const Tensor values = prepared(value);
  const auto coarse = std::make_shared<const attention::Coarse>(
      kOp, queries, keys, is_full ? values : Tensor(), real, usual_scale(query), budget);
  return unpadded(std::get<0>(attention::attend(queries, keys, values, real,
                                                {.op = kOp,
                                                 .by_query = coarse->bits,
                                                 .scale = usual_scale(query),
                                                 .dropout = dropout_p,
                                                 .masks_queries = true,
                                                 .coarse = is_full ? coarse : nullptr})),
                  value);
}

BlockLayout mra2_layout(const Tensor& query, const Tensor& key, const std::optional<Tensor>& mask,
                        int64_t num_blocks, int64_t initial_prior_first_n_blocks,
                        int64_t initial_prior_diagonal_n_blocks) {
  constexpr std::string_view kOp = "mra2_layout";
  const attention::Budget budget =
      checked_budget(kOp, query, key,
                     {.pairs = num_blocks,
                      .first_blocks = initial_prior_first_n_blocks,
                      .diagonal_blocks = initial_prior_diagonal_n_blocks});
  const at::NoGradGuard no_gradient;
  const attention::Coarse coarse(kOp, prepared(query), prepared(key), {},
                                 attention::token_mask(kOp, "mask", mask, query),
                                 usual_scale(query), budget);
  return {kOp, coarse.bits, coarse.bits.size(2), attention::kTile};
}

}  // namespace offgrid::ops
