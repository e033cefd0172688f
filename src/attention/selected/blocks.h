// The blocks of NSA and MoBA: their means, and the choice among them.
#pragma once

#include <string_view>

#include <ATen/core/Tensor.h>

namespace offgrid::attention {

class Blocks {
 public:
  // Cuts each document of `tokens` [B, H, L, D]. `offsets` is from document_offsets, or undefined.
  Blocks(std::string_view op, const at::Tensor& tokens, at::Tensor offsets, int64_t block_size);

  // [B, H, blocks, D] in the dtype of sums. Differentiable.
  [[nodiscard]] at::Tensor means(const at::Tensor& tokens) const;

  // The block_indices for a prepared `query`, and the means of prepared keys.
  [[nodiscard]] at::Tensor choose(const at::Tensor& query, const at::Tensor& key_means,
                                  int64_t list_length, bool is_nsa, double scale) const;

  // For attention to the means: Pattern::key_offsets and key_range.
  [[nodiscard]] at::Tensor mean_offsets() const {
    return offsets_.defined() ? mean_offsets_ : offsets_;
  }
  [[nodiscard]] const at::Tensor& complete_blocks() const { return complete_blocks_; }

 private:
  std::string_view op_;
  at::Tensor offsets_;
  int64_t block_size_;
  at::Tensor indptr_;
  at::Tensor mean_offsets_;
  at::Tensor complete_blocks_;
};

}  // namespace offgrid::attention
