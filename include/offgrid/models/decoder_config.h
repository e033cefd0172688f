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
  int64_t vocab_size = 0;
  int64_t hidden_size = 0;
  int64_t intermediate_size = 0;
  int64_t num_hidden_layers = 0;
  int64_t num_attention_heads = 0;
  std::optional<int64_t> num_key_value_heads = std::nullopt;  ///< by default num_attention_heads
  std::optional<int64_t> head_dim = std::nullopt;  ///< by default hidden_size / num_attention_heads
  /// The keys that a query sees, with its own, or 0 for all: one entry for each layer, one for all
  /// of them, or none.
  // NOLINTNEXTLINE(readability-redundant-member-init): else g++ warns when it is left out
  std::vector<int64_t> sliding_windows = {};
  double rms_norm_eps = 1e-6;
  ops::RotaryOptions rotary = {};
  bool qkv_bias = false;
  bool o_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  bool tie_word_embeddings = false;
  double attention_dropout = 0;
  double initializer_range = 0.02;
  std::optional<int64_t> pad_token_id = std::nullopt;  ///< its row gets no gradient from the lookup
  // NOLINTNEXTLINE(readability-redundant-member-init): else g++ warns when it is left out
  std::vector<int64_t> eos_token_ids = {};

  /// From the text of a config.json. A model type, a kind of rotation or an activation that offgrid
  /// does not have throws `c10::Error`, naming it. Unknown keys are ignored.
  static DecoderConfig parse(std::string_view json);
  /// From that file, or the folder that holds it.
  static DecoderConfig read(const std::filesystem::path& path);
};

}  // namespace offgrid::models
