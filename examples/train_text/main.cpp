// Trains a model of the characters of a text.
#include <cstdlib>

#include "train_text/tasks.h"

namespace offgrid::examples {
namespace {

cxxopts::Options declare_options() {
  cxxopts::Options options("train_text",
                           "Learns to guess the hidden or the next characters of a long text.");
  const auto text = [] { return cxxopts::value<std::string>(); };
  options.add_options(
      "", {{"data", "A UTF-8 text file (default: generated)", text(), "FILE"},
           {"task", "masked or causal", text()->default_value("masked"), "NAME"},
           {"attention",
            "masked: mra (default), window or dense; causal: window (default), nsa, moba or dense",
            text(), "NAME"},
           {"window", "causal: the characters that window and nsa see, with the last",
            number_value("256"), "N"},
           {"length", "Characters in a sequence (default: 4096 on a GPU, else 256)", text(), "N"},
           {"blocks-per-row",
            "Exact blocks of 32 for each block of queries; causal: blocks of 64 that nsa and moba "
            "select",
            number_value("4"), "N"},
           {"epochs", "Passes over the training text (default: 20 on a GPU, else 4)", text(), "N"},
           {"batch-size", "Sequences in a step", number_value("2"), "N"},
           {"hidden", "Features of a character (default: 256 on a GPU, else 64)", text(), "N"},
           {"layers", "Layers (default: 4 on a GPU, else 2)", text(), "N"},
           {"lr", "AdamW's highest learning rate (default: 0.25 / hidden)", text(), "X"}});
  add_run_options(options, "runs/text");
  add_split_option(options, "each sequence of --task causal");
  return options;
}

int run(const cxxopts::ParseResult& arguments) {
  Trainer trainer(arguments, "bf16");
  const std::string task = trainer.config().choose_model(
      "task", {{"masked", "character_encoder"}, {"causal", "character_decoder"}}, "masked");
  TORCH_CHECK(task == "causal" || arguments.count("window") == 0,
              "--window is for --task causal. This task's window comes from --blocks-per-row");
  TORCH_CHECK(task == "causal" || arguments.count("split") == 0, "--split is for --task causal");
  (task == "causal" ? run_causal_task : run_masked_task)(trainer, text_option(arguments, "data"));
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace offgrid::examples

int main(int argc, char** argv) {
  using namespace offgrid::examples;
  return run_program(declare_options, argc, argv, run);
}
