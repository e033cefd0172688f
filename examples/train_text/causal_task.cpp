// The task of guessing the next character.
#include <algorithm>
#include <iostream>

#include <ATen/ATen.h>

#include "offgrid/models/generation.h"

#include "train_text/decoder.h"
#include "train_text/tasks.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

// The sum over all characters after the first, but for unknown ones.
Tensor total_loss(CharacterDecoder& model, const Tensor& tokens, int64_t unknown_token) {
  const Tensor logits = model.forward(tokens.slice(1, 0, -1));
  const Tensor targets = model.domain.part_of(tokens.slice(1, 1), 1);
  return model.domain.all_reduce(at::cross_entropy_loss(logits.flatten(0, 1).to(at::kFloat),
                                                        targets.flatten(), {}, at::Reduction::Sum,
                                                        unknown_token));
}

Tensor scored_characters(const Tensor& tokens, int64_t unknown_token) {
  return tokens.slice(-1, 1).ne(unknown_token).sum().clamp_min(1);
}

// Sequences overlap by one character, so that each is scored once.
double test_loss(CharacterDecoder& model, const Tensor& text, int64_t length,
                 int64_t unknown_token) {
  Tensor total = at::zeros({}, text.options().dtype(at::kDouble));
  for (int64_t first = 0; first + 1 < text.numel(); first += length - 1) {
    total += total_loss(model, text.slice(0, first, first + length).unsqueeze(0), unknown_token);
  }
  return (total / scored_characters(text, unknown_token)).item<double>();
}

// The selections of nsa and moba have no cache, so each character runs the passage so far again.
Tensor continued(CharacterDecoder& model, Tensor passage, int64_t length) {
  constexpr int64_t kCharacters = 300;
  for (int64_t i = 0; i < kCharacters; ++i) {
    const Tensor logits = model.forward(passage.slice(0, 1 - length).unsqueeze(0)).select(1, -1);
    passage = at::cat({passage, models::sample_tokens(logits, {.temperature = 0.8})});
  }
  return passage.slice(0, -kCharacters);
}

}  // namespace

void run_causal_task(Trainer& trainer, const std::optional<std::string>& path) {
  Configuration& config = trainer.config();
  const Settings settings = read_settings(trainer);
  TORCH_CHECK(settings.length >= 2, "--length must be at least 2 for --task causal");
  DecoderSizes sizes{.attention = config.text(Part::kModel, "attention", "window"),
                     .hidden = settings.hidden,
                     .layers = settings.layers,
                     .window = config.integer(Part::kModel, "window", 1, 256),
                     .blocks = config.integer(Part::kModel, "blocks-per-row", 1, 4)};
  const SplitText text(trainer, path);
  const int64_t unknown_token = sizes.characters = text.corpus.hidden_token();
  TORCH_CHECK(text.test.slice(0, 1).ne(unknown_token).any().item<bool>(), text.corpus.name,
              ": its last tenth has no known character to guess, after the first");
  CharacterDecoder model(sizes);
  model.to(trainer.device());
  train::split_sample(model, trainer.domain());

  fit(trainer, model, text.train, settings, [&](const Tensor& tokens) {
    return total_loss(model, tokens, unknown_token) / scored_characters(tokens, unknown_token);
  });
  const at::NoGradGuard no_gradient;
  const train::AutocastGuard autocast = trainer.autocast();
  const double loss =
      trainer.tests() ? test_loss(model, text.test, settings.length, unknown_token) : 0;
  if (trainer.is_leader()) {
    trainer.save(model);
    train::split_sample(model, {});  // the passage is short
    constexpr int64_t kPrompt = 60;
    const Tensor prompt = text.test.slice(0, 0, kPrompt);
    std::cerr << "\nA prompt from the test text:\n"
              << text.corpus.spell(prompt) << "\n\nContinued:\n"
              << text.corpus.spell(continued(model, prompt, settings.length)) << "\n\n";
    report(trainer, text, sizes.attention, settings, "test_loss", loss);
  }
}

}  // namespace offgrid::examples
