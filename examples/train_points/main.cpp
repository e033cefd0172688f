// PointNet++ on shapes and scenes.
#include <cstdlib>

#include <ATen/Context.h>

#include "train_points/tasks.h"

namespace offgrid::examples {
namespace {

cxxopts::Options declare_options() {
  cxxopts::Options options("train_points",
                           "Classifies shapes and segments scenes with PointNet++.");
  const auto text = [] { return cxxopts::value<std::string>(); };
  options.add_options(
      "",
      {{"task", "classify or segment", text()->default_value("classify"), "NAME"},
       {"data",
        "To classify: a folder of .npy arrays, or of OFF meshes like ModelNet (default: generated)",
        text(), "DIR"},
       {"epochs", "Passes over the training data (default: 60 with --data, else 6)", text(), "N"},
       {"batch-size", "Clouds in a step (default: 32 with --data, else 8)", text(), "N"},
       {"samples", "Generated shapes or scenes to train on", number_value("192"), "N"},
       {"points", "Points to draw from a mesh or a generated shape", number_value("1024"), "N"},
       {"multi-scale", "Use the multi-scale classifier"},
       {"lr", "AdamW's first learning rate", number_value("0.002"), "X"},
       {"predict", "Label these files with --weights, and do not train",
        cxxopts::value<std::vector<std::string>>(), "CLOUD..."}});
  add_run_options(options, "runs/points");
  options.parse_positional("predict");
  options.positional_help("").show_positional_help();
  return options;
}

PointSettings read_settings(const cxxopts::ParseResult& arguments) {
  const bool has_data = arguments.count("data") > 0;
  return {.data = text_option(arguments, "data"),
          .epochs = integer_or(arguments, "epochs", 0, has_data ? 60 : 6),
          .batch_size = integer_or(arguments, "batch-size", 2, has_data ? 32 : 8),
          .samples = integer_option(arguments, "samples", 2),
          .points = integer_option(arguments, "points", 1),
          .learning_rate = positive_option(arguments, "lr"),
          .multi_scale = arguments["multi-scale"].as<bool>()};
}

int run(const cxxopts::ParseResult& arguments) {
  const PointSettings settings = read_settings(arguments);
  const auto task = arguments["task"].as<std::string>();
  const bool predicts = arguments.count("predict") > 0;
  TORCH_CHECK(task == "classify" || task == "segment",
              "--task must be classify or segment, but is '", task, "'");
  TORCH_CHECK(!predicts || arguments.count("weights") > 0, "labelling '",
              arguments["predict"].as<std::vector<std::string>>().front(),
              "' needs --weights FILE; see --help");
  TORCH_CHECK(task == "classify" || (!settings.data.has_value() && !settings.multi_scale),
              "--data and --multi-scale are for --task classify");
  const RunOptions options(arguments);
  if (predicts) {
    const auto files = arguments["predict"].as<std::vector<std::string>>();
    return predict(options, files, /*writes_scenes=*/arguments.count("out") > 0) ? EXIT_SUCCESS
                                                                                 : EXIT_FAILURE;
  }
  at::globalContext().setAllowTF32CuBLAS(true);
  Trainer trainer(options);
  if (task == "classify") {
    train_classifier(trainer, settings);
  } else {
    train_segmenter(trainer, settings);
  }
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace offgrid::examples

int main(int argc, char** argv) {
  using namespace offgrid::examples;
  return run_program(declare_options, argc, argv, run);
}
