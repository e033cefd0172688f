// Attention layers on [B, L, E]. A mask is bool or integer [B, L], positive for a real token; pass
// {} for none. The MRA layers have the parameter names of Hugging Face's MRA model.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <ostream>
#include <string>
#include <utility>

#include <torch/arg.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/common.h>
#include <torch/nn/modules/container/any_value.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/nn/pimpl.h>

#include "offgrid/nn/list_of.h"
#include "offgrid/ops/attention.h"
#include "offgrid/ops/transformer.h"

namespace offgrid::nn {

/// Rotary positions for [B, H, L, D] with an even D: features d and d + D / 2 of the token at
/// position p turn by the angle p 10000^(-2 d / D). ops::rotary has the other forms.
at::Tensor rotate_positions(const at::Tensor& x, int64_t first_position = 0);

/// For BlockSparseAttention.
struct BlockSparseAttentionOptions {
  /// Makes the layout for a call's lengths, block size and device.
  using Pattern = std::function<ops::BlockLayout(const ops::BlockGrid&)>;

  BlockSparseAttentionOptions(int64_t embed_dim, int64_t num_heads)
      : embed_dim_(embed_dim), num_heads_(num_heads) {}

  /// @{
  /// E, and the query heads, which must divide it.
  TORCH_ARG(int64_t, embed_dim);
  TORCH_ARG(int64_t, num_heads);
  /// @}
  /// A divisor of num_heads, for grouped-query attention.
  TORCH_ARG(std::optional<int64_t>, num_key_value_heads);
  /// The layout that `forward` uses. By default, 256 tokens on each side of the query.
  TORCH_ARG(Pattern, pattern);
  /// Of the grid that `pattern` gets: 16, 32, 64 or 128.
  TORCH_ARG(int64_t, block_size) = 32;
  /// A query sees no later key, whatever the layout has.
  TORCH_ARG(bool, causal) = false;
  /// Of the attention weights, in training.
  TORCH_ARG(double, dropout) = 0;
  /// In all four projections.
  TORCH_ARG(bool, bias) = true;
  /// Turns queries and keys by their positions.
  TORCH_ARG(bool, rotary) = false;
  /// The base and the form of the rotation.
  TORCH_ARG(ops::RotaryOptions, rotary_options);
};

/// Multi-head attention with the projections q_proj, k_proj, v_proj and out_proj.
class BlockSparseAttentionImpl : public torch::nn::Cloneable<BlockSparseAttentionImpl> {
 public:
  /// With the default options.
  BlockSparseAttentionImpl(int64_t embed_dim, int64_t num_heads)
      : BlockSparseAttentionImpl(BlockSparseAttentionOptions(embed_dim, num_heads)) {}
  explicit BlockSparseAttentionImpl(BlockSparseAttentionOptions options_);

  /// Self-attention. It builds the options' pattern on each call.
  at::Tensor forward(const at::Tensor& x, const at::Tensor& mask = {});

  /// From `x` to `memory` [B, Lk, E], which may be `x` itself. `mask` is the memory's.
  at::Tensor attend(const at::Tensor& x, const at::Tensor& memory, const ops::BlockLayout& layout,
                    const at::Tensor& mask = {});

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  BlockSparseAttentionOptions options;
  /// @{
  /// All read E features. Keys and values have num_key_value_heads heads, and the others are E
  /// wide.
  torch::nn::Linear q_proj{nullptr};
  torch::nn::Linear k_proj{nullptr};
  torch::nn::Linear v_proj{nullptr};
  torch::nn::Linear out_proj{nullptr};
  /// @}

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())})
};
TORCH_MODULE(BlockSparseAttention);

/// For all MRA layers; each reads those that concern it.
struct MraOptions {
  /// From query, key and value [B, H, L, D] and the mask to the output.
  using Attention = std::function<at::Tensor(const at::Tensor&, const at::Tensor&,
                                             const at::Tensor&, const at::Tensor&)>;

  /// @{
  /// E, and the heads, which must divide it.
  TORCH_ARG(int64_t, hidden_size) = 768;
  TORCH_ARG(int64_t, num_attention_heads) = 12;
  /// @}
  /// @{
  /// The budget is block_per_row pairs for each block of 32 in max_position_embeddings tokens,
  /// whatever the input's length.
  TORCH_ARG(int64_t, max_position_embeddings) = 512;
  TORCH_ARG(int64_t, block_per_row) = 4;
  /// @}
  /// @{
  /// As in ops::mra2_attention.
  TORCH_ARG(std::string, approx_mode) = "full";
  TORCH_ARG(int64_t, initial_prior_first_n_blocks) = 0;
  TORCH_ARG(int64_t, initial_prior_diagonal_n_blocks) = 0;
  /// @}
  /// On the exact pairs' weights. Hugging Face has 0.1, and never applies it.
  TORCH_ARG(double, attention_probs_dropout_prob) = 0;
  /// In MraOutput, in training.
  TORCH_ARG(double, hidden_dropout_prob) = 0.1;
  /// In MraOutput.
  TORCH_ARG(double, layer_norm_eps) = 1e-5;
  /// The deviation of new weights.
  TORCH_ARG(double, initializer_range) = 0.02;
  /// The width between MraIntermediate and the MraOutput after it.
  TORCH_ARG(int64_t, intermediate_size) = 3072;
  /// Of MraEncoder.
  TORCH_ARG(int64_t, num_hidden_layers) = 12;
  /// Turns queries and keys as rotate_positions does.
  TORCH_ARG(bool, rotary) = false;
  /// Takes the place of MRA-2, to compare another attention with the same weights.
  TORCH_ARG(Attention, attention);
};

/// The projections `query`, `key` and `value`, and MRA-2. It has no output projection.
class MraSelfAttentionImpl : public torch::nn::Cloneable<MraSelfAttentionImpl> {
 public:
  explicit MraSelfAttentionImpl(MraOptions options_ = {});

  /// [B, L, E] gives [B, L, E], with the heads side by side.
  at::Tensor forward(const at::Tensor& hidden_states, const at::Tensor& mask = {});

  /// The pairs of blocks that MRA-2 chooses for this input.
  ops::BlockLayout layout(const at::Tensor& hidden_states, const at::Tensor& mask = {});

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  MraOptions options;
  /// @{
  /// From E features to E.
  torch::nn::Linear query{nullptr};
  torch::nn::Linear key{nullptr};
  torch::nn::Linear value{nullptr};
  /// @}

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())})
};
TORCH_MODULE(MraSelfAttention);

/// LayerNorm(residual + dropout(dense(x))), from `in_features` to hidden_size.
class MraOutputImpl : public torch::nn::Cloneable<MraOutputImpl> {
 public:
  /// It reads hidden_size, the dropout, the norm's eps and initializer_range from the options.
  MraOutputImpl(MraOptions options_, int64_t in_features);

  /// `x` is [.., in_features]. `residual` and the result are [.., hidden_size].
  at::Tensor forward(const at::Tensor& x, const at::Tensor& residual);

  void reset() override;

  MraOptions options;
  torch::nn::Linear dense{nullptr};    ///< from in_features to hidden_size
  torch::nn::LayerNorm norm{nullptr};  ///< registered as "LayerNorm"

 private:
  int64_t in_features_;
};
TORCH_MODULE(MraOutput);

/// GELU(dense(x)), from hidden_size to intermediate_size.
class MraIntermediateImpl : public torch::nn::Cloneable<MraIntermediateImpl> {
 public:
  explicit MraIntermediateImpl(MraOptions options_);

  /// It acts on the last axis, so the others may be any.
  at::Tensor forward(const at::Tensor& x);

  void reset() override;

  MraOptions options;
  torch::nn::Linear dense{nullptr};  ///< before the GELU
};
TORCH_MODULE(MraIntermediate);

/// output(self(x), x).
class MraAttentionImpl : public torch::nn::Cloneable<MraAttentionImpl> {
 public:
  explicit MraAttentionImpl(MraOptions options_ = {});

  /// [B, L, E] gives [B, L, E].
  at::Tensor forward(const at::Tensor& hidden_states, const at::Tensor& mask = {});

  void reset() override;

  MraOptions options;
  MraSelfAttention self{nullptr};  ///< attends
  MraOutput output{nullptr};       ///< projects, adds the input and norms

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())})
};
TORCH_MODULE(MraAttention);

/// One encoder layer: with a = attention(x), output(intermediate(a), a).
class MraLayerImpl : public torch::nn::Cloneable<MraLayerImpl> {
 public:
  explicit MraLayerImpl(MraOptions options_ = {});

  /// [B, L, E] gives [B, L, E].
  at::Tensor forward(const at::Tensor& hidden_states, const at::Tensor& mask = {});

  void reset() override;

  MraOptions options;
  /// @{
  /// The steps, in the order in which they run.
  MraAttention attention{nullptr};
  MraIntermediate intermediate{nullptr};
  MraOutput output{nullptr};
  /// @}

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())})
};
TORCH_MODULE(MraLayer);

/// num_hidden_layers of them, as `layer.0` and so on.
class MraEncoderImpl : public torch::nn::Cloneable<MraEncoderImpl> {
 public:
  explicit MraEncoderImpl(MraOptions options_ = {});

  /// From embedded tokens [B, L, E] to the last layer's result, of that shape.
  at::Tensor forward(const at::Tensor& hidden_states, const at::Tensor& mask = {});

  void reset() override;

  MraOptions options;
  ListOf<MraLayer> layer;  ///< in the order in which they run

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())})
};
TORCH_MODULE(MraEncoder);

}  // namespace offgrid::nn
