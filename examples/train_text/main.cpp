// Trains on the first nine tenths of a text to guess hidden characters, and tests once, on the
// rest.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <iostream>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/autocast_mode.h>
#include <torch/optim/adamw.h>

#include "offgrid/runtime.h"

#include "common/command_line.h"
#include "common/json_text.h"
#include "common/learning_curve.h"
#include "common/progress.h"
#include "common/schedule.h"
#include "common/weights.h"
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
       {"lr", "AdamW's highest learning rate (default: 0.25 / hidden)", text(), "X"},
       {"seed", "Seeds the generated text, the weights and the masks", number_value("0"), "N"},
       {"out", "Write model.safetensors, loss.svg and blocks.svg here",
        text()->default_value("runs/text"), "DIR"}});
  return options;
}

struct Settings {
  at::Device device;
  ModelConfig model;
  int64_t epochs;
  int64_t batch_size;
  double learning_rate;
  std::filesystem::path out;
};

Settings read_settings(const cxxopts::ParseResult& arguments) {
  const at::Device device = chosen_device(arguments);
  const auto integer_or = [&](const char* name, int64_t on_gpu, int64_t on_cpu) {
    const int64_t usual = device.is_cuda() ? on_gpu : on_cpu;
    return arguments.count(name) > 0 ? integer_option(arguments, name, 1) : usual;
  };
  const int64_t hidden = integer_or("hidden", 256, 64);
  return {.device = device,
          .model = {.attention = arguments["attention"].as<std::string>(),
                    .length = integer_or("length", 4096, 256),
                    .hidden = hidden,
                    .layers = integer_or("layers", 4, 2),
                    .blocks_per_row = integer_option(arguments, "blocks-per-row", 1)},
          .epochs = integer_or("epochs", 20, 4),
          .batch_size = integer_option(arguments, "batch-size", 1),
          .learning_rate = arguments.count("lr") > 0 ? positive_option(arguments, "lr")
                                                     : 0.25 / static_cast<double>(hidden),
          .out = arguments["out"].as<std::string>()};
}

// In bfloat16 on a GPU.
Tensor logits_of(CharacterModel& model, const Tensor& tokens) {
  at::autocast::set_autocast_dtype(at::kCUDA, at::kBFloat16);
  at::autocast::set_autocast_enabled(at::kCUDA, true);
  const Tensor logits = model.forward(tokens);
  at::autocast::set_autocast_enabled(at::kCUDA, false);
  at::autocast::clear_cache();
  return logits.to(at::kFloat);
}

// Returns the mean loss of each epoch. Sequences start at random places.
std::vector<double> fit(CharacterModel& model, const Tensor& text, const Settings& settings) {
  constexpr int64_t kIgnored = -100;
  const int64_t length = std::min(settings.model.length, text.numel());
  const Tensor sequences = text.unfold(0, length, 1);
  const int64_t steps = std::max<int64_t>(text.numel() / (length * settings.batch_size), 1);
  torch::optim::AdamW optimizer(model.parameters(),
                                torch::optim::AdamWOptions().betas({0.9, 0.98}));
  std::vector<double> losses;
  for (int64_t epoch = 0; epoch < settings.epochs; ++epoch) {
    const Tensor total = at::zeros({}, settings.device);
    for (int64_t step = 0; step < steps; ++step) {
      optimizer.param_groups().front().options().set_lr(
          settings.learning_rate * warm_cosine(epoch * steps + step + 1, settings.epochs * steps));
      const Tensor tokens = sequences.index_select(
          0, at::randint(sequences.size(0), {settings.batch_size}, text.options()));
      const Tensor is_hidden = at::rand(tokens.sizes(), settings.device) < kHiddenShare;
      const Tensor logits =
          logits_of(model, tokens.masked_fill(is_hidden, settings.model.characters));
      const Tensor loss = at::cross_entropy_loss(logits.flatten(0, 1),
                                                 at::where(is_hidden, tokens, kIgnored).flatten(),
                                                 {}, at::Reduction::Sum, kIgnored) /
                          is_hidden.sum().clamp_min(1);
      optimizer.zero_grad();
      loss.backward();
      optimizer.step();
      total.add_(loss.detach());
    }
    losses.push_back(total.item<double>() / static_cast<double>(steps));
    finish_epoch(losses, settings.epochs);
  }
  return losses;
}

struct Trial {
  Tensor shown;
  Tensor filled;  // with the guesses in place of the hidden characters
  double accuracy;
};

// The same characters are hidden for every model and seed.
Trial test(CharacterModel& model, const Tensor& text, const Settings& settings) {
  const Tensor draws = at::rand({text.numel()}, at::detail::createCPUGenerator(1));
  const Tensor is_hidden = (draws <= draws.min().clamp_min(kHiddenShare)).to(settings.device);
  const Tensor shown = text.masked_fill(is_hidden, settings.model.characters);
  std::vector<Tensor> guesses = shown.split(settings.model.length);
  for (Tensor& part : guesses) {
    part = logits_of(model, part.unsqueeze(0))[0].argmax(1);
  }
  const Tensor filled = at::where(is_hidden, at::cat(guesses), text);
  synchronize();
  return {.shown = shown,
          .filled = filled,
          .accuracy = filled.eq(text).masked_select(is_hidden).mean(at::kDouble).item<double>()};
}

void write_results(CharacterModel& model, const Corpus& corpus, const std::vector<double>& losses,
                   const Trial& trial, const Settings& settings) {
  constexpr int64_t kPassage = 300;
  const ModelConfig& config = settings.model;
  std::cerr << "\nA test passage:\n"
            << corpus.spell(trial.shown.slice(0, 0, kPassage)) << "\n\nFilled in:\n"
            << corpus.spell(trial.filled.slice(0, 0, kPassage)) << "\n\n";
  save_weights(model, settings.out / "model.safetensors",
               {{"format_version", "1"},
                {"model", "character_encoder"},
                {"config", to_text({{"attention", config.attention},
                                    {"characters", corpus.characters},
                                    {"length", config.length},
                                    {"hidden", config.hidden},
                                    {"layers", config.layers},
                                    {"blocks_per_row", config.blocks_per_row}})}});
  draw_learning_curve(settings.out / "loss.svg", {losses});
  if (config.attention == "mra") {
    model.draw_blocks(settings.out / "blocks.svg", trial.shown.slice(0, 0, config.length));
  }
  std::cerr << "wrote model.safetensors" << (config.attention == "mra" ? ", blocks.svg" : "")
            << " and loss.svg to " << settings.out.string() << '\n';
}

int run(const cxxopts::ParseResult& arguments) {
  const auto started = std::chrono::steady_clock::now();
  Settings settings = read_settings(arguments);
  at::manual_seed(integer_option(arguments, "seed", 0));
  const Corpus corpus = arguments.count("data") > 0
                            ? read_corpus(arguments["data"].as<std::string>())
                            : generate_corpus();
  TORCH_CHECK(corpus.tokens.numel() >= 10, corpus.name, ": has ", corpus.tokens.numel(),
              " characters, too few to keep a tenth for the test");
  settings.model.characters = corpus.hidden_token();
  CharacterModel model(settings.model);
  model.to(settings.device);
  std::filesystem::create_directories(settings.out);

  const Tensor tokens = corpus.tokens.to(settings.device);
  const int64_t split = tokens.numel() * 9 / 10;
  const std::vector<double> losses = fit(model, tokens.slice(0, 0, split), settings);
  const at::NoGradGuard no_gradient;
  model.eval();
  const Trial trial = test(model, tokens.slice(0, split), settings);
  write_results(model, corpus, losses, trial, settings);
  std::cout
      << to_text(
             {{"data", corpus.name},
              {"device", settings.device.str()},
              {"attention", settings.model.attention},
              {"length", settings.model.length},
              {"characters", settings.model.characters},
              {"epochs", settings.epochs},
              {"train_loss", losses.back()},
              {"test_accuracy", trial.accuracy},
              {"seconds",
               std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count()}})
      << '\n';
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace offgrid::examples

int main(int argc, char** argv) {
  using namespace offgrid::examples;
  return run_program(declare_options, argc, argv, run);
}
