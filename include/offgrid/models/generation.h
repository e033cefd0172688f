// Continuing prompts with a CausalLM, token by token through its cache.
#pragma once

#include <cstdint>
#include <vector>

#include "offgrid/models/causal_lm.h"
#include "offgrid/train/captured_call.h"

namespace offgrid::models {

/// How a token is chosen. Draws come from libtorch's generator.
struct Sampling {
  double temperature = 0;  ///< 0 takes the likeliest token
  int64_t top_k = 0;       ///< only so many of the likeliest; 0 for all
  double top_p = 1;        ///< only the fewest of those whose probabilities add up to this
};

/// From logits [B, V] to int64 ids [B], without waiting for the device.
at::Tensor sample_tokens(const at::Tensor& logits, const Sampling& sampling = {});

/// For Generation and `generate`.
struct GenerationOptions {
  /// For each sample. The cache is made this much longer than the prompts.
  int64_t max_new_tokens = 64;
  Sampling sampling = {};  ///< by default, the likeliest token
  /// Integer [B]: sample b's prompt is its first so many ids, and the rest are ignored. By default,
  /// all.
  at::Tensor lengths = {};
  /// `generate` ends a sample with one of these, such as config.eos_token_ids.
  // NOLINTNEXTLINE(readability-redundant-member-init): else g++ warns when it is left out
  std::vector<int64_t> stop_tokens = {};
};

/// For a caller that wants each token as it comes. On CUDA, each step after the second is one
/// replay of a CUDA graph, so the model's weights must stay where they are.
class Generation {
 public:
  /// Runs the prompts, `input_ids` [B, L].
  Generation(CausalLM model, const at::Tensor& input_ids, const GenerationOptions& options = {});

  /// The next token of each sample, int64 [B], on the model's device. It throws after
  /// max_new_tokens.
  at::Tensor next();

  /// Those that `next` last chose from, [B, V]. The next call overwrites them.
  [[nodiscard]] const at::Tensor& logits() const { return logits_; }

 private:
  CausalLM model_;
  Sampling sampling_;
  int64_t limit_;
  int64_t count_ = 0;
  DecoderCache cache_;
  at::Tensor logits_;
  at::Tensor tokens_;
  train::CapturedCall step_;
};

/// The new tokens of each sample, with its stop token if it came to one.
std::vector<std::vector<int64_t>> generate(const CausalLM& model, const at::Tensor& input_ids,
                                           const GenerationOptions& options = {});

}  // namespace offgrid::models
