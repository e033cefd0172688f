// The layers of a decoder, under the parameter names of Hugging Face's Llama and of
// flash-linear-attention. Tokens are [B, L, hidden_size].
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <ostream>

#include <torch/arg.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/common.h>
#include <torch/nn/modules/container/any_value.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/pimpl.h>

#include "offgrid/ops/transformer.h"
#include "offgrid/train/domain.h"

namespace offgrid::nn {

/// How a layer's matrices start: normal with this deviation, in this dtype and on this device.
/// Biases start at 0.
struct WeightInit {
  double initializer_range = 0.02;  ///< 0 gives zeros, for weights that are about to be loaded
  // NOLINTNEXTLINE(readability-redundant-member-init): else g++ warns when it is left out
  at::TensorOptions tensor_options = {};  ///< by default, float32 on the CPU

  /// A new [rows, columns] tensor, drawn from libtorch's generator.
  [[nodiscard]] at::Tensor matrix(int64_t rows, int64_t columns) const;
  /// A Linear whose weight is such a matrix.
  [[nodiscard]] torch::nn::Linear linear(int64_t in_features, int64_t out_features,
                                         bool bias) const;
};

/// int64 [1, length]: each token's index within its document. `cu_seqlens` may be undefined.
at::Tensor document_positions(const at::Tensor& cu_seqlens, int64_t length, at::Device device);

/// ops::rms_norm, with the parameter `weight`.
class RMSNormImpl : public torch::nn::Cloneable<RMSNormImpl> {
 public:
  /// `features` is the size of the last axis. The weight has the dtype and device of
  /// `tensor_options`.
  explicit RMSNormImpl(int64_t features, double eps = 1e-6, at::TensorOptions tensor_options = {});

  /// Norms each row of [.., features].
  at::Tensor forward(const at::Tensor& x);
  /// Of x + residual. `residual` may be undefined.
  ops::NormedSum add(const at::Tensor& x, const at::Tensor& residual);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  at::Tensor weight;  ///< [features], and ones at first

 private:
  int64_t features_;
  double eps_;
  at::TensorOptions tensor_options_;
};
TORCH_MODULE(RMSNorm);

/// For GatedMlp.
struct GatedMlpOptions {
  GatedMlpOptions(int64_t hidden_size, int64_t intermediate_size)
      : hidden_size_(hidden_size), intermediate_size_(intermediate_size) {}

  /// @{
  /// The features of a token outside the MLP, and inside it.
  TORCH_ARG(int64_t, hidden_size);
  TORCH_ARG(int64_t, intermediate_size);
  /// @}
  /// In all three projections.
  TORCH_ARG(bool, bias) = false;
  /// Their first values, dtype and device.
  TORCH_ARG(WeightInit, init);
};

/// down_proj(silu(gate_proj(x)) * up_proj(x)).
class GatedMlpImpl : public torch::nn::Cloneable<GatedMlpImpl> {
 public:
  explicit GatedMlpImpl(const GatedMlpOptions& options_);

  /// The result has the shape of `x`, [.., hidden_size].
  at::Tensor forward(const at::Tensor& x);

  void reset() override;

  GatedMlpOptions options;
  /// @{
  /// The first two go from hidden_size to intermediate_size, and the last goes back.
  torch::nn::Linear gate_proj{nullptr};
  torch::nn::Linear up_proj{nullptr};
  torch::nn::Linear down_proj{nullptr};
  /// @}
};
TORCH_MODULE(GatedMlp);

/// For CausalSelfAttention.
struct CausalSelfAttentionOptions {
  /// From the rotated query and key, the value and cu_seqlens, which may be undefined, to the
  /// output.
  using Attention = std::function<at::Tensor(const at::Tensor&, const at::Tensor&,
                                             const at::Tensor&, const at::Tensor&)>;

  CausalSelfAttentionOptions(int64_t hidden_size, int64_t num_heads)
      : hidden_size_(hidden_size), num_heads_(num_heads) {}

  /// @{
  /// The features of a token, and the query heads.
  TORCH_ARG(int64_t, hidden_size);
  TORCH_ARG(int64_t, num_heads);
  /// @}
  /// By default num_heads, which it must divide.
  TORCH_ARG(std::optional<int64_t>, num_kv_heads);
  /// By default hidden_size / num_heads.
  TORCH_ARG(std::optional<int64_t>, head_dim);
  /// @{
  /// Whether the three projections before attention have biases, and whether the one after it has.
  TORCH_ARG(bool, qkv_bias) = false;
  TORCH_ARG(bool, o_bias) = false;
  /// @}
  /// With one, `q_norm` and `k_norm` norm each head before the rotation, as in Qwen3.
  TORCH_ARG(std::optional<double>, qk_norm_eps);
  /// The keys that a query sees, with its own.
  TORCH_ARG(std::optional<int64_t>, sliding_window);
  /// How positions turn the queries and keys.
  TORCH_ARG(ops::RotaryOptions, rotary);
  /// Of the attention weights, in training.
  TORCH_ARG(double, dropout) = 0;
  /// The weights' first values, dtype and device.
  TORCH_ARG(WeightInit, init);
  /// Takes the place of exact attention, as ops::moba_attention may. There is then no window, mask,
  /// dropout or cache. In a split sequence it gets all tokens, and some key heads with their
  /// queries.
  TORCH_ARG(Attention, attention);
};

/// Where the tokens of a call stand. Any may be undefined. They describe the whole of a sequence
/// that is split among processes.
struct TokenPlaces {
  /// [B or 1, L]; by default the index within the document, plus the cached length. It only
  /// rotates.
  at::Tensor position_ids = {};
  at::Tensor cu_seqlens = {};                    ///< packed documents, for B = 1 and no cache
  at::Tensor key_mask = {};                      ///< [B, L], or with a cache [B, capacity]
  std::optional<int64_t> length = std::nullopt;  ///< L, which only a split sequence needs
};

/// One layer's part of a cache. The layer writes the new tokens, and its caller adds them to the
/// lengths.
struct LayerCache {
  at::Tensor keys;     ///< [B, num_kv_heads, capacity, head_dim]
  at::Tensor values;   ///< likewise
  at::Tensor lengths;  ///< integer [B]
};

/// Causal attention with rotary positions, and the projections q_proj, k_proj, v_proj and o_proj.
class CausalSelfAttentionImpl : public torch::nn::Cloneable<CausalSelfAttentionImpl>,
                                public train::Splittable {
 public:
  explicit CausalSelfAttentionImpl(CausalSelfAttentionOptions options_);

  /// With a cache there is no gradient.
  at::Tensor forward(const at::Tensor& x, const TokenPlaces& places = {},
                     const std::optional<LayerCache>& cache = std::nullopt);

  void reset() override;
  void split(const train::Domain& domain) override { domain_ = domain; }
  void pretty_print(std::ostream& stream) const override;

  CausalSelfAttentionOptions options;
  /// @{
  /// From hidden_size to head_dim features for each query head or key head, and from the first
  /// back.
  torch::nn::Linear q_proj{nullptr};
  torch::nn::Linear k_proj{nullptr};
  torch::nn::Linear v_proj{nullptr};
  torch::nn::Linear o_proj{nullptr};
  /// @}
  /// @{
  /// Over head_dim. They are empty without `qk_norm_eps`.
  RMSNorm q_norm{nullptr};
  RMSNorm k_norm{nullptr};
  /// @}

 private:
  train::Domain domain_;
};
TORCH_MODULE(CausalSelfAttention);

/// For NativeSparseAttention.
struct NativeSparseAttentionOptions {
  /// @{
  /// The features of a token, the query heads, the key heads, which must divide those, and the even
  /// number of features in a head.
  TORCH_ARG(int64_t, hidden_size) = 2048;
  TORCH_ARG(int64_t, num_heads) = 64;
  TORCH_ARG(int64_t, num_kv_heads) = 4;
  TORCH_ARG(int64_t, head_dim) = 64;
  /// @}
  /// In q_proj, k_proj and v_proj. The other two never have one.
  TORCH_ARG(bool, qkv_bias) = false;
  /// @{
  /// These three are as in ops::NsaOptions.
  TORCH_ARG(int64_t, block_size) = 64;
  TORCH_ARG(int64_t, block_counts) = 16;
  TORCH_ARG(int64_t, window_size) = 512;
  /// @}
  /// The `theta` of ops::RotaryOptions.
  TORCH_ARG(double, rope_theta) = 10000;
  /// The weights' first values, dtype and device.
  TORCH_ARG(WeightInit, init);
};

/// ops::nsa_attention with rotary positions. The gates are the sigmoid of g_proj(x), read as
/// [heads, 3].
class NativeSparseAttentionImpl : public torch::nn::Cloneable<NativeSparseAttentionImpl>,
                                  public train::Splittable {
 public:
  explicit NativeSparseAttentionImpl(const NativeSparseAttentionOptions& options_ = {});

  /// The last two are as in TokenPlaces.
  at::Tensor forward(const at::Tensor& hidden_states, const at::Tensor& cu_seqlens = {},
                     std::optional<int64_t> length = std::nullopt);

  void reset() override;
  void split(const train::Domain& domain) override { domain_ = domain; }
  void pretty_print(std::ostream& stream) const override;

  NativeSparseAttentionOptions options;
  /// @{
  /// As in CausalSelfAttentionImpl, and `g_proj` goes from hidden_size to 3 num_heads.
  torch::nn::Linear q_proj{nullptr};
  torch::nn::Linear k_proj{nullptr};
  torch::nn::Linear v_proj{nullptr};
  torch::nn::Linear g_proj{nullptr};
  torch::nn::Linear o_proj{nullptr};
  /// @}

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())},
                           {2, torch::nn::AnyValue(std::optional<int64_t>())})

 private:
  train::Domain domain_;
};
TORCH_MODULE(NativeSparseAttention);

}  // namespace offgrid::nn
