// A decoder-only language model, under the parameter names of Hugging Face's Llama. It takes token
// ids. After train::split_sample every member passes the whole sequence, and gets its share of the
// hidden states or logits, but all of the losses.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include <torch/nn/modules/embedding.h>

#include "offgrid/models/decoder_config.h"
#include "offgrid/nn/decoder.h"
#include "offgrid/nn/list_of.h"

namespace offgrid::models {

/// The keys and values of the tokens so far. Each call with it appends its tokens, and adds them to
/// `lengths`. Lowering a sample's length forgets its last tokens.
struct DecoderCache {
  at::Tensor keys;      ///< [layers, B, key heads, capacity, head_dim]
  at::Tensor values;    ///< likewise
  at::Tensor lengths;   ///< int64 [B]
  at::Tensor key_mask;  ///< bool [B, capacity], once a call has had an attention_mask
};

/// Any may be left out.
struct DecoderInputs {
  /// Bool or integer [B, L], for this call's tokens: the others do not see a token with 0. It
  /// shifts no position.
  at::Tensor attention_mask = {};
  /// [N + 1], for B = 1 and no cache: the starts of packed documents, and their end. Nothing else
  /// separates documents.
  at::Tensor cu_seqlens = {};
  /// [B or 1, L]; by default the index within the document, plus the cached length. It only
  /// rotates.
  at::Tensor position_ids = {};
  /// With a cache there is no gradient.
  DecoderCache* cache = nullptr;
};

/// Attention and then a gated MLP, each on a norm of the residual stream, to which it adds.
class DecoderLayerImpl : public torch::nn::Cloneable<DecoderLayerImpl> {
 public:
  /// `index` counts from 0, and picks the layer's entry of `config.sliding_windows`.
  DecoderLayerImpl(DecoderConfig config, int64_t index, const nn::WeightInit& init);

  /// The residual stream is x + residual, on the way in and on the way out. Each addition waits for
  /// the next norm, which does it in the same pass. `residual` may start undefined.
  void forward(at::Tensor& x, at::Tensor& residual, const nn::TokenPlaces& places,
               const std::optional<nn::LayerCache>& cache);

  void reset() override;

  /// @{
  /// The steps, in the order in which they run.
  nn::RMSNorm input_layernorm{nullptr};
  nn::CausalSelfAttention self_attn{nullptr};
  nn::RMSNorm post_attention_layernorm{nullptr};
  nn::GatedMlp mlp{nullptr};
  /// @}

 private:
  DecoderConfig config_;
  int64_t index_;
  nn::WeightInit init_;
};
TORCH_MODULE(DecoderLayer);

/// The model without its head.
class DecoderImpl : public torch::nn::Cloneable<DecoderImpl>, public train::Splittable {
 public:
  /// With random weights, of the dtype and on the device of `tensor_options`.
  explicit DecoderImpl(DecoderConfig config_, at::TensorOptions tensor_options = {});

  /// Integer ids [B, L] to hidden states [B, L, hidden_size], after the last norm.
  at::Tensor forward(const at::Tensor& input_ids, const DecoderInputs& inputs = {});

  /// An empty cache on the model's device, in its dtype or in autocast's.
  [[nodiscard]] DecoderCache new_cache(int64_t batch, int64_t capacity) const;

  void reset() override;
  void split(const train::Domain& domain) override { domain_ = domain; }

  DecoderConfig config;
  torch::nn::Embedding embed_tokens{nullptr};  ///< [vocab_size, hidden_size]
  nn::ListOf<DecoderLayer> layers;             ///< num_hidden_layers of them
  nn::RMSNorm norm{nullptr};                   ///< after the last layer

 private:
  at::TensorOptions tensor_options_;
  train::Domain domain_;
};
TORCH_MODULE(Decoder);

/// A Decoder, and the head that scores each possible next token.
class CausalLMImpl : public torch::nn::Cloneable<CausalLMImpl>, public train::Splittable {
 public:
  /// With random weights, of this dtype and on this device.
  explicit CausalLMImpl(DecoderConfig config_, at::TensorOptions tensor_options = {});

  /// The logits, [B, L, vocab_size].
  at::Tensor forward(const at::Tensor& input_ids, const DecoderInputs& inputs = {});

  /// [B, L - 1], in float32 or float64: the loss of each token after the first, given those before
  /// it. The logits never exist all at once. `labels` is like `input_ids`, and is that by default.
  /// The loss is 0 where the label is -100, where either token is masked, and between documents.
  at::Tensor token_losses(const at::Tensor& input_ids, const DecoderInputs& inputs = {},
                          const at::Tensor& labels = {});

  /// Their mean over the tokens that count.
  at::Tensor loss(const at::Tensor& input_ids, const DecoderInputs& inputs = {},
                  const at::Tensor& labels = {});

  /// From hidden states to logits, with `lm_head` or the tied embedding.
  [[nodiscard]] at::Tensor head(const at::Tensor& hidden_states) const;

  void reset() override;
  void split(const train::Domain& domain) override { domain_ = domain; }

  DecoderConfig config;
  Decoder model{nullptr};              ///< gives the hidden states, and makes caches
  torch::nn::Linear lm_head{nullptr};  ///< empty with tie_word_embeddings

 private:
  [[nodiscard]] const at::Tensor& head_weight() const;

  at::TensorOptions tensor_options_;
  train::Domain domain_;
};
TORCH_MODULE(CausalLM);

/// Reads a Hugging Face folder as it is: config.json, and safetensors weights in one file or
/// several. The model is in eval mode, and in float32 on the CPU unless `tensor_options` say
/// otherwise.
CausalLM load_causal_lm(const std::filesystem::path& folder, at::TensorOptions tensor_options = {});

}  // namespace offgrid::models
