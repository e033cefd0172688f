#include "train_text/decoder.h"

#include <ATen/ATen.h>

#include "offgrid/ops/selected_attention.h"

namespace offgrid::examples {

using at::Tensor;

CharacterDecoder::Attention CharacterDecoder::add_attention(const std::string& name,
                                                            const DecoderSizes& sizes) {
  constexpr int64_t kHeads = 4;
  constexpr int64_t kBlockSize = 64;
  TORCH_CHECK(sizes.hidden % (2 * kHeads) == 0, "--hidden must be a multiple of ", 2 * kHeads,
              ", but is ", sizes.hidden);
  if (sizes.attention == "nsa") {
    TORCH_CHECK(sizes.blocks >= 3, "--blocks-per-row must be at least 3 for nsa, but is ",
                sizes.blocks);
    const nn::NativeSparseAttention layer(nn::NativeSparseAttentionOptions()
                                              .hidden_size(sizes.hidden)
                                              .num_heads(kHeads)
                                              .num_kv_heads(kHeads / 2)
                                              .head_dim(sizes.hidden / kHeads)
                                              .block_size(kBlockSize)
                                              .block_counts(sizes.blocks)
                                              .window_size(sizes.window));
    return [module = register_module(name, layer)](const Tensor& x, int64_t length) {
      return module->forward(x, {}, length);
    };
  }
  auto options = nn::CausalSelfAttentionOptions(sizes.hidden, kHeads).num_kv_heads(kHeads / 2);
  if (sizes.attention == "window") {
    options.sliding_window(sizes.window);
  } else if (sizes.attention == "moba") {
    options.attention([blocks = sizes.blocks](const Tensor& query, const Tensor& key,
                                              const Tensor& value, const Tensor& /*cu_seqlens*/) {
      return ops::moba_attention(query, key, value,
                                 {.moba_chunk_size = kBlockSize, .moba_topk = blocks});
    });
  } else {
    TORCH_CHECK(sizes.attention == "dense",
                "--attention must be window, nsa, moba or dense for --task ", "causal, but is '",
                sizes.attention, "'");
  }
  return [module = register_module(name, nn::CausalSelfAttention(options))](
             const Tensor& x, int64_t length) { return module->forward(x, {.length = length}); };
}

CharacterDecoder::CharacterDecoder(const DecoderSizes& sizes) {
  const nn::WeightInit init;
  embedding_ = register_module(
      "embedding",
      torch::nn::Embedding(torch::nn::EmbeddingOptions(sizes.characters + 1, sizes.hidden)
                               ._weight(init.matrix(sizes.characters + 1, sizes.hidden))));
  for (int64_t i = 0; i < sizes.layers; ++i) {
    const auto name = [&](const char* part) { return c10::str(part, "_", i); };
    layers_.push_back({register_module(name("attention_norm"), nn::RMSNorm(sizes.hidden)),
                       add_attention(name("attention"), sizes),
                       register_module(name("mlp_norm"), nn::RMSNorm(sizes.hidden)),
                       register_module(name("mlp"), nn::GatedMlp(nn::GatedMlpOptions(
                                                        sizes.hidden, 3 * sizes.hidden)))});
  }
  norm_ = register_module("norm", nn::RMSNorm(sizes.hidden));
  head_ = register_module("head", init.linear(sizes.hidden, sizes.characters, /*bias=*/false));
}

// The text is short, so a model without dropout soon learns it by heart.
Tensor CharacterDecoder::dropped(const Tensor& branch, int64_t length) const {
  constexpr double kRate = 0.1;
  if (!domain.is_split() || !is_training()) {
    return at::dropout(branch, kRate, is_training());
  }
  // Each process draws the whole mask, so that a run is the same however it is split.
  const Tensor whole =
      at::dropout(branch.new_ones({branch.size(0), length, branch.size(2)}), kRate, /*train=*/true);
  return branch * domain.part_of(whole, 1).ne(0) * (1 / (1 - kRate));
}

Tensor CharacterDecoder::forward(const Tensor& tokens) {
  const int64_t length = tokens.size(1);
  Tensor x = dropped(embedding_(domain.part_of(tokens, 1)), length);
  Tensor residual;
  for (Layer& layer : layers_) {
    const ops::NormedSum first = layer.attention_norm->add(x, residual);
    const ops::NormedSum second =
        layer.mlp_norm->add(dropped(layer.attention(first.normed, length), length), first.sum);
    x = dropped(layer.mlp(second.normed), length);
    residual = second.sum;
  }
  return head_(norm_->add(x, residual).normed);
}

}  // namespace offgrid::examples
