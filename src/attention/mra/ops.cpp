// MRA-2 attention: exact attention on the blocks that the coarse level selects, which starts from
// the coarse level's result for all the others.
#include <memory>

#include "offgrid/ops/attention.h"

#include "attention/core/operands.h"
#include "attention/mra/coarse.h"
#include "core/checks.h"
#include "core/op.h"

namespace offgrid::ops {
namespace {

using at::Tensor;
using attention::check_operand;
using attention::default_scale;
using attention::prepared;
using attention::unpadded;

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

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define_composite(
      library,
      "mra2_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, int num_blocks, "
      "str approx_mode, int initial_prior_first_n_blocks=0, "
      "int initial_prior_diagonal_n_blocks=0, float dropout_p=0.0) -> Tensor",
      mra2_attention);
}

}  // namespace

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
      kOp, queries, keys, is_full ? values : Tensor(), real, default_scale(query), budget);
  return unpadded(std::get<0>(attention::attend(queries, keys, values, real,
                                                {.op = kOp,
                                                 .by_query = coarse->bits,
                                                 .scale = default_scale(query),
                                                 .dropout = dropout_p,
                                                 .masks_queries = true,
                                                 .initial = is_full ? coarse : nullptr})),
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
                                 default_scale(query), budget);
  return {kOp, coarse.bits, coarse.bits.size(2), attention::kTile};
}

}  // namespace offgrid::ops
