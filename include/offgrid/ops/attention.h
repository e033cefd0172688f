// Attention with exact masks, block layouts or a cache, and MRA-2. Queries, keys and values are
// [batch, heads, tokens, features].
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <tuple>

#include <ATen/core/Tensor.h>

namespace offgrid::ops {

/// The pairs of tokens that a layout covers.
struct BlockGrid {
  int64_t query_length = 0;      ///< Lq, in tokens
  int64_t key_length = 0;        ///< Lk, in tokens
  int64_t block_size = 32;       ///< 16, 32, 64 or 128
  at::Device device = at::kCPU;  ///< on which the layout is built

  /// @{
  /// The length over block_size, rounded up.
  [[nodiscard]] int64_t query_blocks() const;
  [[nodiscard]] int64_t key_blocks() const;
  /// @}
};

/// A set of key blocks for each sample, query head and query block, with perhaps a window and
/// global tokens, which are exact to the token. A sample or head axis of size 1 serves all. A
/// layout is immutable, cheap to copy, and takes two bits for each pair of blocks. It is built on
/// the current stream, without waiting for it.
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

  /// Each query sees exactly the keys that are at most `window` tokens from it. Sequences of
  /// unequal length are aligned at their ends, as for `causal`.
  static BlockLayout sliding_window(const BlockGrid& grid, int64_t window);

  /// The first `count` queries see all keys, and all queries see the first `count` keys.
  static BlockLayout global_tokens(const BlockGrid& grid, int64_t count);

  /// The diagonal, and every `dilation`th block on both sides of it, `reach` times.
  static BlockLayout dilated(const BlockGrid& grid, int64_t reach, int64_t dilation);

  /// Distinct blocks for each row and each of `heads`, from libtorch's generator.
  static BlockLayout random(const BlockGrid& grid, int64_t blocks_per_row, int64_t heads = 1);

  /// The union: it has a pair of tokens if either layout does.
  BlockLayout operator|(const BlockLayout& other) const;

  /// The same pairs, for tensors on `device`.
  [[nodiscard]] BlockLayout to(at::Device device) const;
  /// @{
  /// As in the BlockGrid that the layout covers.
  [[nodiscard]] at::Device device() const { return by_query_.device(); }
  [[nodiscard]] int64_t block_size() const { return block_size_; }
  [[nodiscard]] int64_t query_blocks() const { return by_query_.size(2); }
  [[nodiscard]] int64_t key_blocks() const { return by_key_.size(2); }
  /// @}

  /// The blocks that hold any pair, as a new tensor that from_mask takes.
  [[nodiscard]] at::Tensor block_mask() const;

  /// The rest is for the library's own use. A layout with a window or global tokens has these too.
  struct TokenRules {
    int64_t query_length = 0;
    int64_t key_length = 0;
    int64_t window = -1;
    int64_t global_tokens = 0;
    at::Tensor whole_blocks;  ///< by query; undefined if there are none
  };

  /// Takes int32 words of bits, [B, H, blocks, words].
  BlockLayout(std::string_view op, at::Tensor by_query, at::Tensor by_key, int64_t block_size);
  [[nodiscard]] const at::Tensor& by_query() const { return by_query_; }
  [[nodiscard]] const at::Tensor& by_key() const { return by_key_; }
  [[nodiscard]] const std::optional<TokenRules>& token_rules() const { return token_rules_; }

 private:
  at::Tensor by_query_;
  at::Tensor by_key_;
  int64_t block_size_;
  std::optional<TokenRules> token_rules_;
};

/// A query sees a key of its own document if every option allows it. Query i has the position
/// p = i + (the end of the document's keys) - (the end of its queries), which is i + Lk - Lq for a
/// whole sample. No mask shifts a position.
struct AttentionOptions {
  /// Bool or integer [B, Lk], positive for a real key. A floating mask or a negative value might be
  /// additive, and is refused. Masked keys and values may hold anything, even NaN.
  std::optional<at::Tensor> key_mask = std::nullopt;
  /// Only keys j <= p.
  bool causal = false;
  /// By default 1 / sqrt(D).
  std::optional<double> scale = std::nullopt;
  /// In [0, 1), on the attention weights. It draws from libtorch's generator whenever it is not 0.
  double dropout_p = 0;

  /// @{
  /// Only keys j >= p - window_left, and j <= p + window_right. -1 is no limit.
  int64_t window_left = -1;
  int64_t window_right = -1;
  /// @}
  /// So many keys at the start of each document are exempt from window_left.
  int64_t first_tokens = 0;
  /// [N + 1], for B = 1: document n has the tokens from entry n up to entry n + 1. The entries
  /// start at 0 and never fall. Tokens after the last see nothing, and may hold anything.
  std::optional<at::Tensor> cu_seqlens = std::nullopt;
  /// @{
  /// In its place, the offsets of each side.
  std::optional<at::Tensor> cu_seqlens_q = std::nullopt;
  std::optional<at::Tensor> cu_seqlens_k = std::nullopt;
  /// @}
  /// Integer [B or 1, Lq, 2], holding (first, last): only keys first <= j < last.
  std::optional<at::Tensor> key_range = std::nullopt;

  /// The next three change the scaled score s, in this order. If positive, softcap tanh(s /
  /// softcap).
  double softcap = 0;
  /// [H] or [B, H]: subtracts slope |p - j|. It gets no gradient.
  std::optional<at::Tensor> alibi_slopes = std::nullopt;
  /// [B or 1, H or 1, Lk]: adds the key's entry.
  std::optional<at::Tensor> key_bias = std::nullopt;
  /// [H]: one more logit in each softmax, which has no value.
  std::optional<at::Tensor> sinks = std::nullopt;
};

/// The weighted sums of the values, and what it takes to merge them with those over other keys.
struct AttentionResult {
  at::Tensor output;  ///< [B, H, Lq, Dv]
  at::Tensor lse;     ///< [B, H, Lq], the log-sum-exp of each query's scores, in float32 or float64
};

/// `query` is [B, H, Lq, D], `key` [B, Hkv, Lk, D] and `value` [B, Hkv, Lk, Dv], where Hkv divides
/// H, and D and Dv are 1 to 256. A query that sees no key gives 0, and an lse of -infinity or its
/// sink.
///
/// Both results are differentiable, once. Follows autocast.
AttentionResult exact_attention(const at::Tensor& query, const at::Tensor& key,
                                const at::Tensor& value, const AttentionOptions& options = {});

/// The same, on the pairs that `layout` has too. Returns the output and lse.
std::tuple<at::Tensor, at::Tensor> block_sparse_attention(const at::Tensor& query,
                                                          const at::Tensor& key,
                                                          const at::Tensor& value,
                                                          const BlockLayout& layout,
                                                          const AttentionOptions& options = {});

/// Those of AttentionOptions that apply to a cache. Unlike there, `causal` is the default.
struct CacheOptions {
  /// @{
  /// As in AttentionOptions.
  bool causal = true;
  std::optional<double> scale = std::nullopt;
  int64_t window_left = -1;
  int64_t window_right = -1;
  int64_t first_tokens = 0;
  double softcap = 0;
  std::optional<at::Tensor> alibi_slopes = std::nullopt;
  std::optional<at::Tensor> sinks = std::nullopt;
  /// @}
  std::optional<at::Tensor> key_mask = std::nullopt;  ///< [B, C]
};

/// Attention to the filled slots of `key_cache` [B, Hkv, C, D] and `value_cache` [B, Hkv, C, Dv].
/// `cache_seqlens` [B], on their device, counts those; the others may hold anything. A new `key`
/// and `value` [B, Hkv, Lq, ...] are first written in place after them. The caller then adds Lq to
/// `cache_seqlens`. A sample whose cache would overflow is a fault, and writes nothing.
///
/// One CUDA graph serves all lengths. There is no gradient. Under autocast, it works in the cache's
/// dtype.
AttentionResult cached_attention(const at::Tensor& query, const at::Tensor& key_cache,
                                 const at::Tensor& value_cache, const at::Tensor& cache_seqlens,
                                 const std::optional<at::Tensor>& key = std::nullopt,
                                 const std::optional<at::Tensor>& value = std::nullopt,
                                 const CacheOptions& options = {});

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
