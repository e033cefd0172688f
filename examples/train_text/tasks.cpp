#include "train_text/tasks.h"

#include <algorithm>
#include <iostream>

#include <ATen/ATen.h>

#include "offgrid/train/fused_adam.h"

#include "common/fingerprint.h"

namespace offgrid::examples {
namespace {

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
    std::cerr << news << ". They share one token, and are not learnt\n";
  }
  return unknown;
}

}  // namespace

Settings read_settings(Trainer& trainer) {
  Configuration& config = trainer.config();
  const bool on_gpu = trainer.device().is_cuda();
  const int64_t hidden = config.integer(Part::kModel, "hidden", 1, on_gpu ? 256 : 64);
  return {
      .length = config.integer(Part::kModel, "length", 1, on_gpu ? 4096 : 256),
      .hidden = hidden,
      .layers = config.integer(Part::kModel, "layers", 1, on_gpu ? 4 : 2),
      .epochs = config.integer(Part::kSchedule, "epochs", 0, on_gpu ? 20 : 4),
      .batch_size = config.integer(Part::kBatching, "batch-size", 1, 2),
      .learning_rate = config.positive(Part::kSchedule, "lr", 0.25 / static_cast<double>(hidden))};
}

SplitText::SplitText(Trainer& trainer, const std::optional<std::string>& path)
    : corpus(chosen_corpus(trainer.config(), path)),
      unknown(use_trained_vocabulary(trainer.config(), corpus)) {
  const at::Tensor tokens = corpus.tokens.to(trainer.device());
  train = tokens.slice(0, 0, tokens.numel() * 9 / 10);
  test = tokens.slice(0, train.numel());
}

void fit(Trainer& trainer, torch::nn::Module& model, const at::Tensor& text,
         const Settings& settings, const std::function<at::Tensor(const at::Tensor&)>& loss) {
  const int64_t length = std::min(settings.length, text.numel());
  const at::Tensor sequences = text.unfold(0, length, 1);
  const int64_t steps = std::max<int64_t>(text.numel() / (length * settings.batch_size), 1);
  train::FusedAdamW optimizer(model.parameters(), torch::optim::AdamWOptions().betas({0.9, 0.98}));
  trainer.fit({.model = &model,
               .optimizer = &optimizer,
               .samples = steps * settings.batch_size,
               .batch_size = settings.batch_size,
               .epochs = settings.epochs,
               .learning_rate = warm_cosine(settings.learning_rate, 0.05),
               .loss =
                   [&](const at::Tensor& members, int64_t /*step*/) {
                     return loss(sequences.index_select(
                         0, at::randint(sequences.size(0), members.sizes(), text.options())));
                   },
               .steady_from = 0});
}

void report(const Trainer& trainer, const SplitText& text, const std::string& attention,
            const Settings& settings, const std::string& metric, double score) {
  trainer.report({{"data", text.corpus.name},
                  {"attention", attention},
                  {"length", settings.length},
                  {"characters", text.corpus.hidden_token()},
                  {"unknown_characters", text.unknown},
                  {"epochs", settings.epochs},
                  {metric, score}});
}

}  // namespace offgrid::examples
