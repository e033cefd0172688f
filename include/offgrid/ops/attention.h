// Block-sparse attention and MRA-2. Queries, keys and values are [batch, heads, tokens, features].
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <tuple>

#include <ATen/core/Tensor.h>

namespace offgrid::ops {

/// The pairs of tokens that a layout covers.
struct BlockGrid {
  int64_t query_length = 0;
  int64_t key_length = 0;
  int64_t block_size = 32;  ///< 16, 32, 64 or 128
  at::Device device = at::kCPU;

  [[nodiscard]] int64_t query_blocks() const;
  [[nodiscard]] int64_t key_blocks() const;
};

/// A set of key blocks for each sample, query head and query block. A sample or head axis of size 1
/// serves all. A layout is immutable, cheap to copy, and takes two bits for each pair of blocks. It
/// is built on the current stream, without waiting for it.
class BlockLayout {
 public:
  /// `block_mask` is bool [B or 1, H or 1, query blocks, key blocks].
  static BlockLayout from_mask(const at::Tensor& block_mask, int64_t block_size = 32);

  /// `indices` is [B or 1, H or 1, P], and holds query block * key_blocks + key block in any order.
  /// Repeats count once.
  static BlockLayout from_indices(const at::Tensor& indices, int64_t query_blocks,
                                  int64_t key_blocks, int64_t block_size = 32);

  /// `lists` is [B or 1, H or 1, query blocks, M], and holds key blocks, or -1 for none.
  static BlockLayout from_lists(const at::Tensor& lists, int64_t key_blocks,
                                int64_t block_size = 32);

  /// The blocks in which some key is at most `window` tokens from some query. Sequences of unequal
  /// length are aligned at their ends, as for `causal`.
  static BlockLayout sliding_window(const BlockGrid& grid, int64_t window);

  /// The blocks of the first `count` tokens see all, and all see them.
  static BlockLayout global_tokens(const BlockGrid& grid, int64_t count);

  /// The diagonal, and every `dilation`th block on both sides of it, `reach` times.
  static BlockLayout dilated(const BlockGrid& grid, int64_t reach, int64_t dilation);

  /// Distinct blocks for each row and each of `heads`, from libtorch's generator.
  static BlockLayout random(const BlockGrid& grid, int64_t blocks_per_row, int64_t heads = 1);

  /// The union.
  BlockLayout operator|(const BlockLayout& other) const;

  [[nodiscard]] BlockLayout to(at::Device device) const;
  [[nodiscard]] at::Device device() const { return by_query_.device(); }
  [[nodiscard]] int64_t block_size() const { return block_size_; }
  [[nodiscard]] int64_t query_blocks() const { return by_query_.size(2); }
  [[nodiscard]] int64_t key_blocks() const { return by_key_.size(2); }

  /// A new tensor, as from_mask takes it.
  [[nodiscard]] at::Tensor block_mask() const;

  /// For the library's own use: int32 words of bits, [B, H, blocks, words].
  BlockLayout(std::string_view op, at::Tensor by_query, at::Tensor by_key, int64_t block_size);
  [[nodiscard]] const at::Tensor& by_query() const { return by_query_; }
  [[nodiscard]] const at::Tensor& by_key() const { return by_key_; }

 private:
  at::Tensor by_query_;
  at::Tensor by_key_;
  int64_t block_size_;
};

struct AttentionOptions {
  /// Bool or integer [B, Lk], positive for a real key. A floating mask or a negative value might be
  /// additive, and is refused. Masked keys and values may hold anything, even NaN.
  std::optional<at::Tensor> key_mask = std::nullopt;
  /// Query i sees key j only if j <= i + Lk - Lq.
  bool causal = false;
  /// By default 1 / sqrt(D).
  std::optional<double> scale = std::nullopt;
  /// In [0, 1), on the attention weights. It draws from libtorch's generator whenever it is not 0.
  double dropout_p = 0;
};

/// `query` is [B, H, Lq, D], `key` [B, Hkv, Lk, D] and `value` [B, Hkv, Lk, Dv], where Hkv divides
/// H, and D and Dv are 1 to 256. Returns the output [B, H, Lq, Dv] and the log-sum-exp of each
/// query's scores [B, H, Lq], in float32 or float64. A query that sees no key gives 0 and
/// -infinity.
///
/// Both results are differentiable, once. Follows autocast.
std::tuple<at::Tensor, at::Tensor> block_sparse_attention(const at::Tensor& query,
                                                          const at::Tensor& key,
                                                          const at::Tensor& value,
                                                          const BlockLayout& layout,
                                                          const AttentionOptions& options = {});

/// Multi-resolution attention over [B, H, L, D], for L up to 2^20. Each head attends exactly within
/// its `num_blocks` best pairs of 32-token blocks. With `approx_mode` "full", block means stand in
/// for all other pairs; with "sparse", those are left out.
///
/// `mask` is bool or integer [B, L], positive for a real token, or absent; other tokens give 0. The
/// priors go first in the budget: the rows and columns of the first blocks, and a band of that many
/// blocks about the diagonal, rounded up to an odd number. Dropout acts on the exact pairs alone.
/// Differentiable once, but not through the choice of pairs. Follows autocast.
at::Tensor mra2_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const std::optional<at::Tensor>& mask, int64_t num_blocks,
                          std::string_view approx_mode, int64_t initial_prior_first_n_blocks = 0,
                          int64_t initial_prior_diagonal_n_blocks = 0, double dropout_p = 0);

/// The pairs that mra2_attention chooses.
BlockLayout mra2_layout(const at::Tensor& query, const at::Tensor& key,
                        const std::optional<at::Tensor>& mask, int64_t num_blocks,
                        int64_t initial_prior_first_n_blocks = 0,
                        int64_t initial_prior_diagonal_n_blocks = 0);

}  // namespace offgrid::ops
