// MRA-2 attention: exact attention on the blocks that the coarse level selects, which starts from
// the coarse level's result for all the others.
#include <memory>
#include <vector>

#include "offgrid/ops/attention.h"

#include "attention/core/operands.h"
#include "attention/layout/layout.h"
#include "attention/mra/coarse.h"
#include "core/checks.h"
#include "core/op.h"

namespace offgrid::attention {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

void check_mra2(std::string_view op, const Tensor& query, const Tensor& key, const Budget& budget) {
  check_operand(op, "query", query, {-1, -1, -1, -1}, "[B, H, L, D]", query);
  check_operand(op, "key", key, query.sym_sizes(), "[B, H, L, D]", query);
  check_mra2_length(op, query);
  core::check_not_negative(op, "num_blocks", budget.pairs);
  core::check_not_negative(op, "initial_prior_first_n_blocks", budget.first_blocks);
  core::check_not_negative(op, "initial_prior_diagonal_n_blocks", budget.diagonal_blocks);
}

Tensor attend_mra2(const Tensor& query, const Tensor& key, const Tensor& value,
                   const OptionalTensor& mask, SymInt num_blocks, std::string_view approx_mode,
                   int64_t first_blocks, int64_t diagonal_blocks, double dropout_p) {
  constexpr std::string_view kOp = "mra2_attention";
  const Budget budget{num_blocks, first_blocks, diagonal_blocks};
  check_mra2(kOp, query, key, budget);
  check_operand(kOp, "value", value, query.sym_sizes(), "[B, H, L, D]", query);
  const bool is_full = approx_mode == "full";
  TORCH_CHECK(is_full || approx_mode == "sparse", kOp,
              ": approx_mode must be full or sparse, but is '", approx_mode, "'");
  const Tensor real = token_mask(kOp, "mask", mask, query);
  const Tensor queries = prepared(query);
  const Tensor keys = prepared(key);
  const Tensor values = prepared(value);
  const auto coarse = std::make_shared<const Coarse>(
      kOp, queries, keys, is_full ? values : Tensor(), real, default_scale(query), budget);
  const Pattern pattern{.op = kOp,
                        .mask = real,
                        .by_query = coarse->bits(),
                        .masks_queries = 1,
                        .scale = default_scale(query),
                        .dropout = dropout_p};
  return unpadded(std::get<0>(attend({queries, keys, values, pattern}, is_full ? coarse : nullptr)),
                  value);
}

ops::BlockLayout select_pairs(const Tensor& query, const Tensor& key, const OptionalTensor& mask,
                              const Budget& budget) {
  constexpr std::string_view kOp = "mra2_layout";
  check_mra2(kOp, query, key, budget);
  const Tensor bits = Coarse(kOp, prepared(query.detach()), prepared(key.detach()), {},
                             token_mask(kOp, "mask", mask, query), default_scale(query), budget)
                          .bits();
  return layout_of_bits(kOp, bits, bits.sym_size(2), kTile);
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define_composite(
      library,
      "mra2_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, SymInt num_blocks, "
      "str approx_mode, int initial_prior_first_n_blocks=0, "
      "int initial_prior_diagonal_n_blocks=0, float dropout_p=0.0) -> Tensor",
      attend_mra2);
  core::define_composite(
      library,
      "mra2_layout(Tensor query, Tensor key, Tensor? mask, SymInt num_blocks, "
      "int initial_prior_first_n_blocks=0, int initial_prior_diagonal_n_blocks=0) -> Tensor[]",
      [](const Tensor& query, const Tensor& key, const OptionalTensor& mask, SymInt num_blocks,
         int64_t first_blocks, int64_t diagonal_blocks) {
        const ops::BlockLayout layout =
            select_pairs(query, key, mask, {num_blocks, first_blocks, diagonal_blocks});
        return std::vector{layout.by_query(), layout.by_key()};
      });
}

}  // namespace
}  // namespace offgrid::attention

namespace offgrid::ops {

using at::Tensor;

Tensor mra2_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                      const std::optional<Tensor>& mask, int64_t num_blocks,
                      std::string_view approx_mode, int64_t initial_prior_first_n_blocks,
                      int64_t initial_prior_diagonal_n_blocks, double dropout_p) {
  return attention::attend_mra2(query, key, value, mask, num_blocks, approx_mode,
                                initial_prior_first_n_blocks, initial_prior_diagonal_n_blocks,
                                dropout_p);
}

BlockLayout mra2_layout(const Tensor& query, const Tensor& key, const std::optional<Tensor>& mask,
                        int64_t num_blocks, int64_t initial_prior_first_n_blocks,
                        int64_t initial_prior_diagonal_n_blocks) {
  return attention::select_pairs(
      query, key, mask,
      {num_blocks, initial_prior_first_n_blocks, initial_prior_diagonal_n_blocks});
}

}  // namespace offgrid::ops
