// The sizes and options of a decoder of the Llama, Mistral, Qwen2 or Qwen3 kind.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

#include "offgrid/ops/transformer.h"

namespace offgrid::models {

/// The kinds differ only in these options. Most have the names of Hugging Face's config.json.
struct DecoderConfig {
  int64_t vocab_size = 0;           ///< token ids lie in [0, vocab_size)
  int64_t hidden_size = 0;          ///< the features of a token between the layers
  int64_t intermediate_size = 0;    ///< the width inside each gated MLP
  int64_t num_hidden_layers = 0;    ///< pairs of attention and MLP
  int64_t num_attention_heads = 0;  ///< of the queries
  std::optional<int64_t> num_key_value_heads = std::nullopt;  ///< by default num_attention_heads
  std::optional<int64_t> head_dim = std::nullopt;  ///< by default hidden_size / num_attention_heads
  /// The keys that a query sees, with its own, or 0 for all: one entry for each layer, one for all
  /// of them, or none.
  // NOLINTNEXTLINE(readability-redundant-member-init): else g++ warns when it is left out
  std::vector<int64_t> sliding_windows = {};
  double rms_norm_eps = 1e-6;        ///< added to the mean square in every norm
  ops::RotaryOptions rotary = {};    ///< how positions turn the queries and keys
  bool qkv_bias = false;             ///< in the projections before attention, as in Qwen2
  bool o_bias = false;               ///< in the projection after it
  bool mlp_bias = false;             ///< in all three projections of an MLP
  bool qk_norm = false;              ///< norms each head's queries and keys, as in Qwen3
  bool tie_word_embeddings = false;  ///< the head uses the embedding's weight
  double attention_dropout = 0;      ///< of the attention weights, in training
  double initializer_range = 0.02;   ///< the deviation of new matrices
  std::optional<int64_t> pad_token_id = std::nullopt;  ///< its row gets no gradient from the lookup
  /// The tokens that end a text. Generation stops at them only if they are its `stop_tokens`.
  // NOLINTNEXTLINE(readability-redundant-member-init): else g++ warns when it is left out
  std::vector<int64_t> eos_token_ids = {};

  /// From the text of a config.json. A model type, a kind of rotation or an activation that offgrid
  /// does not have throws `c10::Error`, naming it. Unknown keys are ignored.
  static DecoderConfig parse(std::string_view json);
  /// From that file, or the folder that holds it.
  static DecoderConfig read(const std::filesystem::path& path);
};

}  // namespace offgrid::models
