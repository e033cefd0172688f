// The task of guessing hidden characters.
#include <algorithm>
#include <iostream>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "train_text/encoder.h"
#include "train_text/tasks.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

constexpr double kHiddenShare = 0.15;

ModelConfig read_encoder(Configuration& config, const Settings& settings) {
  return {.attention = config.text(Part::kModel, "attention", "mra"),
          .length = settings.length,
          .hidden = settings.hidden,
          .layers = settings.layers,
          .blocks_per_row = config.integer(Part::kModel, "blocks-per-row", 1, 4)};
}

Tensor hidden_character_loss(CharacterModel& model, const Tensor& tokens, int64_t hidden_token) {
  constexpr int64_t kIgnored = -100;
  const Tensor is_hidden =
      (at::rand(tokens.sizes(), tokens.device()) < kHiddenShare) & (tokens != hidden_token);
  const Tensor logits = model.forward(tokens.masked_fill(is_hidden, hidden_token));
  return at::cross_entropy_loss(logits.flatten(0, 1).to(at::kFloat),
                                at::where(is_hidden, tokens, kIgnored).flatten(), {},
                                at::Reduction::Sum, kIgnored) /
         is_hidden.sum().clamp_min(1);
}

struct Trial {
  Tensor shown;
  Tensor filled;  // with the guesses in place of the hidden characters
  double accuracy;
};

// The same characters are hidden for every model and seed.
Trial test(CharacterModel& model, const Tensor& text, const ModelConfig& config) {
  const Tensor draws = at::rand({text.numel()}, at::detail::createCPUGenerator(1));
  const Tensor is_hidden = (draws <= draws.min().clamp_min(kHiddenShare)).to(text.device());
  const Tensor shown = text.masked_fill(is_hidden, config.characters);
  std::vector<Tensor> guesses = shown.split(config.length);
  for (Tensor& part : guesses) {
    part = model.forward(part.unsqueeze(0))[0].argmax(1);
  }
  const Tensor filled = at::where(is_hidden, at::cat(guesses), text);
  return {.shown = shown,
          .filled = filled,
          .accuracy = filled.eq(text).masked_select(is_hidden).mean(at::kDouble).item<double>()};
}

void write_results(const Trainer& trainer, CharacterModel& model, const Corpus& corpus,
                   const Trial& trial, const ModelConfig& config) {
  constexpr int64_t kPassage = 300;
  std::cerr << "\nA test passage:\n"
            << corpus.spell(trial.shown.slice(0, 0, kPassage)) << "\n\nFilled in:\n"
            << corpus.spell(trial.filled.slice(0, 0, kPassage)) << "\n\n";
  const Picture blocks{"blocks.svg", [&](const std::filesystem::path& path) {
                         model.draw_blocks(path, trial.shown.slice(0, 0, config.length));
                       }};
  trainer.save(model, config.attention == "mra" ? std::optional(blocks) : std::nullopt);
}

}  // namespace

void run_masked_task(Trainer& trainer, const std::optional<std::string>& path) {
  const Settings settings = read_settings(trainer);
  ModelConfig config = read_encoder(trainer.config(), settings);
  const SplitText text(trainer, path);
  config.characters = text.corpus.hidden_token();
  CharacterModel model(config);
  model.to(trainer.device());

  fit(trainer, model, text.train, settings, [&](const Tensor& tokens) {
    return hidden_character_loss(model, tokens, config.characters);
  });
  if (trainer.is_leader()) {
    const at::NoGradGuard no_gradient;
    const train::AutocastGuard autocast = trainer.autocast();
    const Trial trial = test(model, text.test, config);
    write_results(trainer, model, text.corpus, trial, config);
    report(trainer, text, config.attention, settings, "test_accuracy", trial.accuracy);
  }
}

}  // namespace offgrid::examples
