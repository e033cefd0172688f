#include "attention/plain.h"

#include <cmath>

#include "decoder/plain.h"

namespace offgrid::test::plain {
namespace {

constexpr int64_t kBlock = 32;

Tensor by_token(const Tensor& table, int64_t block_size, int64_t queries, int64_t keys) {
  const auto blocks = [&](int64_t length) {
    return at::arange(length, table.options().dtype(at::kLong)).floor_divide(block_size);
  };
  return table.index_select(2, blocks(queries)).index_select(3, blocks(keys));
}

// [B, 1, L, 1]
Tensor real_tokens(const Tensor& x, const Tensor& mask) {
  return (mask.defined() ? mask.ne(0) : x.new_ones({x.size(0), x.size(2)}, at::kBool))
      .unsqueeze(1)
      .unsqueeze(3);
}

Tensor block_sums(const Tensor& x) {
  const int64_t n = (x.size(2) + kBlock - 1) / kBlock;
  return at::constant_pad_nd(x, {0, 0, 0, n * kBlock - x.size(2)}).unflatten(2, {n, kBlock}).sum(3);
}

Tensor coarse_logits(const Tensor& query, const Tensor& key, const Tensor& real) {
  const auto means = [&](const Tensor& x) {
    return block_sums(x * real) / block_sums(real).clamp_min(1);
  };
  return product(means(query), means(key).mT()) / std::sqrt(query.size(3));
}

}  // namespace

Tensor product(const Tensor& left, const Tensor& right) {
  const at::ScalarType sums = at::promote_types(left.scalar_type(), at::kFloat);
  return left.to(sums).matmul(right.to(sums)).to(left.scalar_type());
}

std::pair<Tensor, Tensor> softmax(const Tensor& scores, const Tensor& seen) {
  const Tensor is_empty = seen.any(3, true).logical_not();
  const Tensor masked = scores.masked_fill(seen.logical_not(), -kInf).masked_fill(is_empty, 0);
  return {masked.softmax(3).masked_fill(is_empty, 0),
          masked.logsumexp(3).masked_fill(is_empty.squeeze(3), -kInf)};
}

Tensors attention(const Tensor& query, const Tensor& key, const Tensor& value,
                  const Tensor& block_mask, int64_t block_size,
                  const ops::AttentionOptions& options, const Tensor& kept) {
  return exact(query, key, value, options,
               by_token(block_mask, block_size, query.size(2), key.size(2)), kept);
}

Tensor selection(const Tensor& query, const Tensor& key, const Tensor& mask, const Mra& mra) {
  const Tensor real = real_tokens(query, mask);
  const Tensor is_live = (block_sums(real) > 0) & (block_sums(real) > 0).mT();
  const Tensor logits =
      coarse_logits(query.detach(), key.detach(), real).masked_fill(is_live.logical_not(), -kInf);
  if (logits.numel() == 0) {
    return logits > 0;
  }
  const Tensor columns = at::arange(logits.size(3), logits.options());
  const Tensor rows = columns.unsqueeze(1);
  const Tensor is_near =
      (rows - columns).abs() <= (mra.diagonal_blocks > 0 ? mra.diagonal_blocks / 2 : -1);
  const Tensor priors = (rows < mra.first_blocks) * 1 + (columns < mra.first_blocks) + is_near;
  const Tensor scores =
      (logits - logits.amax(3, true) + 5000 * priors).masked_fill(is_live.logical_not(), -kInf);
  const Tensor ranks =
      scores.flatten(2).argsort(/*stable=*/true, 2, /*descending=*/true).argsort(int64_t{2});
  return (ranks < mra.num_blocks).view_as(scores) & is_live;
}

// Within a coarse pair every token has the same weight, so they add up to the block's mean value.
Tensor mra2(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
            const Mra& mra, Tensor selected) {
  const int64_t length = query.size(2);
  const Tensor real = real_tokens(query, mask);
  selected = by_token(selected.defined() ? selected : selection(query, key, mask, mra), kBlock,
                      length, length);
  const Tensor scores =
      at::where(selected, product(query, key.mT()) / std::sqrt(query.size(3)),
                by_token(coarse_logits(query, key, real), kBlock, length, length));
  return product(
      softmax(scores, real & real.mT() & (selected | (std::string(mra.mode) == "full"))).first,
      value);
}

Tensor clustered(at::IntArrayRef sizes) {
  const Tensor themes =
      at::randn({sizes[0], sizes[1], (sizes[2] + kBlock - 1) / kBlock, sizes[3]}, at::kDouble);
  return 0.6 * themes.repeat_interleave(kBlock, 2).slice(2, 0, sizes[2]) +
         0.8 * at::randn(sizes, at::kDouble);
}

}  // namespace offgrid::test::plain
