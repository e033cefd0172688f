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
       {"points", "Points to draw from each shape (default: 1024, or all that arrays have)", text(),
        "N"},
       {"multi-scale", "Use the multi-scale classifier"},
       {"lr", "AdamW's first learning rate", number_value("0.002"), "X"},
       {"predict", "Label these files with --weights, and do not train",
        cxxopts::value<std::vector<std::string>>(), "CLOUD..."},
       {"columns", "With --predict: the float32 values of a point in a .bin scan", text(), "N"}});
  add_run_options(options, "runs/points");
  options.parse_positional("predict");
  options.positional_help("").show_positional_help();
  return options;
}

// All but the classes. The points are 0 if nothing has set them yet.
ModelConfig read_model(Configuration& config, const cxxopts::ParseResult& arguments) {
  const std::string task = config.choose_model(
      "task", {{"classify", "pointnet2_classifier"}, {"segment", "pointnet2_segmenter"}},
      "classify");
  ModelConfig model{.segments = task == "segment",
                    .multi_scale = config.flag(Part::kModel, "multi-scale")};
  if (!model.segments &&
      (arguments.count("points") > 0 || config.trained_with<int64_t>("points"))) {
    model.points = config.integer(Part::kModel, "points", 1, 0);
  }
  TORCH_CHECK(!model.segments || !model.multi_scale, "--multi-scale is for --task classify");
  return model;
}

int label_files(const cxxopts::ParseResult& arguments) {
  const RunOptions options(arguments);
  const auto files = arguments["predict"].as<std::vector<std::string>>();
  TORCH_CHECK(options.weights.has_value(), "labelling '", files.front(),
              "' needs --weights FILE; see --help");
  const SavedRun saved = SavedRun::read_weights(*options.weights);
  Configuration config(arguments, saved);
  ModelConfig layout = read_model(config, arguments);
  layout.classes = config.inherit("classes", layout.classes);
  TORCH_CHECK(!layout.classes.empty() && (layout.segments || layout.points > 0), saved.file,
              ": was not written by train_points: its config has no classes or no points");
  PointModel model(layout, options.device);
  saved.load_into(model.network());
  const bool has_columns = arguments.count("columns") > 0;
  const PredictSettings settings{
      .files = files,
      .columns =
          has_columns ? std::optional(integer_option(arguments, "columns", 3)) : std::nullopt,
      .out = arguments.count("out") > 0 ? std::optional(options.out) : std::nullopt,
      .seed = integer_option(arguments, "seed", 0),
      .amp_dtype = amp_dtype(text_option(arguments, "amp").value_or("off"))};
  return predict(model, settings) ? EXIT_SUCCESS : EXIT_FAILURE;
}

int run(const cxxopts::ParseResult& arguments) {
  if (arguments.count("predict") > 0) {
    return label_files(arguments);
  }
  TORCH_CHECK(arguments.count("columns") == 0, "--columns is for the .bin scans of --predict");
  at::globalContext().setAllowTF32CuBLAS(true);
  Trainer trainer(arguments);
  Configuration& config = trainer.config();
  const ModelConfig model = read_model(config, arguments);
  const bool has_data = arguments.count("data") > 0;
  TORCH_CHECK(!model.segments || !has_data, "--data is for --task classify");
  const PointSettings settings{
      .data = text_option(arguments, "data"),
      .epochs = config.integer(Part::kSchedule, "epochs", 0, has_data ? 60 : 6),
      .batch_size = config.integer(Part::kBatching, "batch-size", 2, has_data ? 32 : 8),
      .samples = config.integer(Part::kData, "samples", 2, 192),
      .learning_rate = config.positive(Part::kSchedule, "lr", 0.002)};
  (model.segments ? train_segmenter : train_classifier)(trainer, settings, model);
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace offgrid::examples

int main(int argc, char** argv) {
  using namespace offgrid::examples;
  return run_program(declare_options, argc, argv, run);
}
