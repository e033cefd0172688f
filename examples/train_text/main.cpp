// Trains on the first nine tenths of a text to guess hidden characters, and tests once, on the
// rest.
#include <algorithm>
#include <cstdlib>
#include <iostream>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "offgrid/train/fused_adam.h"

#include "common/fingerprint.h"
#include "common/trainer.h"
#include "train_text/corpus.h"
#include "train_text/model.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

constexpr double kHiddenShare = 0.15;

cxxopts::Options declare_options() {
  cxxopts::Options options("train_text", "Learns to guess hidden characters of a long text.");
  const auto text = [] { return cxxopts::value<std::string>(); };
  options.add_options(
      "",
      {{"data", "A UTF-8 text file (default: generated)", text(), "FILE"},
       {"attention", "mra, window or dense", text()->default_value("mra"), "NAME"},
       {"length", "Characters in a sequence (default: 4096 on a GPU, else 256)", text(), "N"},
       {"blocks-per-row", "Exact blocks of 32 for each block of queries", number_value("4"), "N"},
       {"epochs", "Passes over the training text (default: 20 on a GPU, else 4)", text(), "N"},
       {"batch-size", "Sequences in a step", number_value("2"), "N"},
       {"hidden", "Features of a character (default: 256 on a GPU, else 64)", text(), "N"},
       {"layers", "Encoder layers (default: 4 on a GPU, else 2)", text(), "N"},
       {"lr", "AdamW's highest learning rate (default: 0.25 / hidden)", text(), "X"}});
  add_run_options(options, "runs/text");
  return options;
}

struct Settings {
  ModelConfig model;
  int64_t epochs;
  int64_t batch_size;
  double learning_rate;
};

Settings read_settings(Configuration& config, bool on_gpu) {
  config.name_model("character_encoder");
  const int64_t hidden = config.integer(Part::kModel, "hidden", 1, on_gpu ? 256 : 64);
  return {
      .model = {.attention = config.text(Part::kModel, "attention", "mra"),
                .length = config.integer(Part::kModel, "length", 1, on_gpu ? 4096 : 256),
                .hidden = hidden,
                .layers = config.integer(Part::kModel, "layers", 1, on_gpu ? 4 : 2),
                .blocks_per_row = config.integer(Part::kModel, "blocks-per-row", 1, 4)},
      .epochs = config.integer(Part::kSchedule, "epochs", 0, on_gpu ? 20 : 4),
      .batch_size = config.integer(Part::kBatching, "batch-size", 1, 2),
      .learning_rate = config.positive(Part::kSchedule, "lr", 0.25 / static_cast<double>(hidden))};
}

Corpus chosen_corpus(Configuration& config, const std::optional<std::string>& path) {
  Corpus corpus = path.has_value() ? read_corpus(*path) : generate_corpus();
  TORCH_CHECK(corpus.tokens.numel() >= 10, corpus.name, ": has ", corpus.tokens.numel(),
              " characters, too few to keep a tenth for the test");
  if (path.has_value()) {
    config.use_data(corpus.name,
                    Fingerprint().add(corpus.tokens).add(c10::Join("", corpus.characters)).text());
  } else {
    config.use_generated_data();
  }
  return corpus;
}

// Gives the text the tokens that the weights know. Returns the count of characters that have none.
int64_t use_trained_vocabulary(Configuration& config, Corpus& corpus) {
  const int64_t unknown = corpus.renumber(config.inherit("characters", corpus.characters));
  const std::string news = c10::str(corpus.name, ": ", unknown, " of its ", corpus.tokens.numel(),
                                    " characters are not in the vocabulary of ", config.file());
  TORCH_CHECK(2 * unknown <= corpus.tokens.numel(), news, "; train a new model");
  if (unknown > 0) {
    std::cerr << news << ". They stay hidden, are not learnt, and count as wrong guesses\n";
  }
  return unknown;
}

// Sequences start at random places.
void fit(Trainer& trainer, CharacterModel& model, const Tensor& text, const Settings& settings) {
  constexpr int64_t kIgnored = -100;
  const int64_t length = std::min(settings.model.length, text.numel());
  const Tensor sequences = text.unfold(0, length, 1);
  const int64_t steps = std::max<int64_t>(text.numel() / (length * settings.batch_size), 1);
  const auto loss = [&](const Tensor& members, int64_t /*step*/) {
    const Tensor tokens =
        sequences.index_select(0, at::randint(sequences.size(0), members.sizes(), text.options()));
    const Tensor is_hidden = (at::rand(tokens.sizes(), text.device()) < kHiddenShare) &
                             (tokens != settings.model.characters);
    const Tensor logits = model.forward(tokens.masked_fill(is_hidden, settings.model.characters));
    return at::cross_entropy_loss(logits.flatten(0, 1).to(at::kFloat),
                                  at::where(is_hidden, tokens, kIgnored).flatten(), {},
                                  at::Reduction::Sum, kIgnored) /
           is_hidden.sum().clamp_min(1);
  };
  train::FusedAdamW optimizer(model.parameters(), torch::optim::AdamWOptions().betas({0.9, 0.98}));
  trainer.fit({.model = &model,
               .optimizer = &optimizer,
               .samples = steps * settings.batch_size,
               .batch_size = settings.batch_size,
               .epochs = settings.epochs,
               .learning_rate = warm_cosine(settings.learning_rate, 0.05),
               .loss = loss,
               .steady_from = 0});
}

struct Trial {
  Tensor shown;
  Tensor filled;  // with the guesses in place of the hidden characters
  double accuracy;
};

// The same characters are hidden for every model and seed.
Trial test(CharacterModel& model, const Tensor& text, const Settings& settings) {
  const Tensor draws = at::rand({text.numel()}, at::detail::createCPUGenerator(1));
  const Tensor is_hidden = (draws <= draws.min().clamp_min(kHiddenShare)).to(text.device());
  const Tensor shown = text.masked_fill(is_hidden, settings.model.characters);
  std::vector<Tensor> guesses = shown.split(settings.model.length);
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

int run(const cxxopts::ParseResult& arguments) {
  Trainer trainer(arguments, "bf16");
  Settings settings = read_settings(trainer.config(), trainer.device().is_cuda());
  Corpus corpus = chosen_corpus(trainer.config(), text_option(arguments, "data"));
  const int64_t unknown = use_trained_vocabulary(trainer.config(), corpus);
  settings.model.characters = corpus.hidden_token();
  CharacterModel model(settings.model);
  model.to(trainer.device());

  const Tensor tokens = corpus.tokens.to(trainer.device());
  const int64_t split = tokens.numel() * 9 / 10;
  fit(trainer, model, tokens.slice(0, 0, split), settings);
  if (trainer.is_leader()) {
    const at::NoGradGuard no_gradient;
    const train::AutocastGuard autocast = trainer.autocast();
    const Trial trial = test(model, tokens.slice(0, split), settings);
    write_results(trainer, model, corpus, trial, settings.model);
    trainer.report({{"data", corpus.name},
                    {"attention", settings.model.attention},
                    {"length", settings.model.length},
                    {"characters", settings.model.characters},
                    {"unknown_characters", unknown},
                    {"epochs", settings.epochs},
                    {"test_accuracy", trial.accuracy}});
  }
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace offgrid::examples

int main(int argc, char** argv) {
  using namespace offgrid::examples;
  return run_program(declare_options, argc, argv, run);
}
