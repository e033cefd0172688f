// Attention over blocks of keys that each query selects, and the two published ways to select them.
// Operands are as for exact_attention. The ops follow autocast, and are differentiable once.
#pragma once

#include <cstdint>
#include <optional>

#include "offgrid/ops/attention.h"

namespace offgrid::ops {

/// For `selected_attention`.
struct SelectedOptions {
  int64_t block_size = 64;                     ///< 1 or more
  bool causal = true;                          ///< hides later keys, even in a selected block
  std::optional<double> scale = std::nullopt;  ///< by default 1 / sqrt(D)
  std::optional<at::Tensor> cu_seqlens = std::nullopt;  ///< as in AttentionOptions
};

/// `block_indices` is integer [B, Hs, Lq, S], where Hs is 1, Hkv or H. Head h reads list h / (H /
/// Hs). Entry c stands for the block_size keys from c block_size on, counted from the start of the
/// query's document. A list is a set in any order, with -1 for none. Any other entry outside the
/// document is a fault.
AttentionResult selected_attention(const at::Tensor& query, const at::Tensor& key,
                                   const at::Tensor& value, const at::Tensor& block_indices,
                                   const SelectedOptions& options = {});

/// For `nsa_attention` and `nsa_block_indices`.
struct NsaOptions {
  int64_t block_size = 64;    ///< the keys in a block, both for the means and for the selection
  int64_t block_counts = 16;  ///< 3 or more
  int64_t window_size = 512;  ///< the keys in the window, with the query's own; 0 drops the branch
  /// @{
  /// As in AttentionOptions.
  std::optional<double> scale = std::nullopt;
  std::optional<at::Tensor> cu_seqlens = std::nullopt;
  /// @}
};

/// Native Sparse Attention (Yuan et al., 2025), which is causal self-attention:
///
///   g_cmp (attention to the means of complete blocks) + g_slc (to nsa_block_indices) + g_swa (to a
///   window)
///
/// The gates are [B, H, L]. `g_swa` may be absent if there is no window.
at::Tensor nsa_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const at::Tensor& g_cmp, const at::Tensor& g_slc,
                         const std::optional<at::Tensor>& g_swa, const NsaOptions& options = {});

/// int32 [B, Hkv, L, block_counts], rising and then -1: the first block, the query's own, the one
/// before that, and those whose means get the most attention from the heads of the group. Ties go
/// to the lower block.
at::Tensor nsa_block_indices(const at::Tensor& query, const at::Tensor& key,
                             const NsaOptions& options = {});

/// For `moba_attention` and `moba_block_indices`.
struct MobaOptions {
  int64_t moba_chunk_size = 512;  ///< the keys in a block
  int64_t moba_topk = 4;          ///< blocks, with the query's own
  /// @{
  /// As in AttentionOptions.
  std::optional<double> scale = std::nullopt;
  std::optional<at::Tensor> cu_seqlens = std::nullopt;
  /// @}
};

/// Mixture of Block Attention (Lu et al., 2025): causal self-attention to moba_block_indices.
at::Tensor moba_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const MobaOptions& options = {});

/// int32 [B, H, L, moba_topk], rising and then -1: the query's own block, and the earlier ones
/// whose mean keys have the highest dot product with it. Ties go to the lower block.
at::Tensor moba_block_indices(const at::Tensor& query, const at::Tensor& key,
                              const MobaOptions& options = {});

}  // namespace offgrid::ops
