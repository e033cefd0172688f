// PointNet++ on shapes and scenes.
#include <cstdlib>

#include <ATen/Context.h>

#include "common/command_line.h"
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
       {"seed", "Seeds the data, the weights and the sampling", number_value("0"), "N"},
       {"out", "Write model.safetensors, loss.svg and coloured PLY files here", text(), "DIR"},
       {"weights", "A model.safetensors to predict with", text(), "FILE"},
       {"predict", "Label these files, and do not train",
        cxxopts::value<std::vector<std::string>>(), "CLOUD..."}});
  options.parse_positional("predict");
  options.positional_help("").show_positional_help();
  return options;
}

PointSettings read_settings(const cxxopts::ParseResult& arguments) {
  const auto path = [&](const char* name) {
    return arguments.count(name) > 0
               ? std::optional<std::filesystem::path>(arguments[name].as<std::string>())
               : std::nullopt;
  };
  const auto integer_or = [&](const char* name, int64_t least, int64_t with_data,
                              int64_t generated) {
    const int64_t usual = arguments.count("data") > 0 ? with_data : generated;
    return arguments.count(name) > 0 ? integer_option(arguments, name, least) : usual;
  };
  return {.device = chosen_device(arguments),
          .data = path("data"),
          .out = path("out"),
          .epochs = integer_or("epochs", 1, 60, 6),
          .batch_size = integer_or("batch-size", 2, 32, 8),
          .samples = integer_option(arguments, "samples", 2),
          .points = integer_option(arguments, "points", 1),
          .seed = integer_option(arguments, "seed", 0),
          .learning_rate = positive_option(arguments, "lr"),
          .multi_scale = arguments["multi-scale"].as<bool>()};
}

int run(const cxxopts::ParseResult& arguments) {
  PointSettings settings = read_settings(arguments);
  const auto task = arguments["task"].as<std::string>();
  const bool predicts = arguments.count("predict") > 0;
  TORCH_CHECK(task == "classify" || task == "segment",
              "--task must be classify or segment, but is '", task, "'");
  TORCH_CHECK(!predicts || arguments.count("weights") > 0, "labelling '",
              arguments["predict"].as<std::vector<std::string>>().front(),
              "' needs --weights FILE; see --help");
  TORCH_CHECK(predicts || arguments.count("weights") == 0,
              "--weights needs files to label: --predict CLOUD...");
  TORCH_CHECK(task == "classify" || (!settings.data.has_value() && !settings.multi_scale),
              "--data and --multi-scale are for --task classify");
  if (task == "segment" && !predicts && !settings.out.has_value()) {
    settings.out = "runs/segment";
  }
  if (settings.out.has_value()) {
    std::filesystem::create_directories(*settings.out);
  }
  at::manual_seed(settings.seed);
  at::globalContext().setAllowTF32CuBLAS(!predicts);

  if (predicts) {
    const auto files = arguments["predict"].as<std::vector<std::string>>();
    return predict(settings, arguments["weights"].as<std::string>(), files) ? EXIT_SUCCESS
                                                                            : EXIT_FAILURE;
  }
  (task == "classify" ? train_classifier : train_segmenter)(settings);
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace offgrid::examples

int main(int argc, char** argv) {
  using namespace offgrid::examples;
  return run_program(declare_options, argc, argv, run);
}
