// Networks on shapes and scenes.
#include <cstdlib>

#include <ATen/Context.h>

#include "train_points/tasks.h"

namespace offgrid::examples {
namespace {

cxxopts::Options declare_options() {
  cxxopts::Options options("train_points", "Classifies shapes, and segments scenes.");
  const auto text = [] { return cxxopts::value<std::string>(); };
  options.add_options(
      "",
      {{"task", "classify or segment", text()->default_value("classify"), "NAME"},
       {"data",
        "To classify: a folder of .npy arrays, or of OFF meshes like ModelNet. To segment: a "
        "folder with labelled clouds in train/ and test/ (default: generated)",
        text(), "DIR"},
       {"model",
        "To segment: spunet, ptv3, pointnext or pointnet2 (default: spunet with --data, else "
        "pointnet2)",
        text(), "NAME"},
       {"voxel-size", "To segment: in the clouds' units (default: from the spacing of the points)",
        text(), "X"},
       {"votes", "To segment: rotations that vote on each label (default: 4)", text(), "N"},
       {"epochs", "Passes over the training data (default: 60 with --data, else 6)", text(), "N"},
       {"batch-size", "Clouds in a step (default: 32 to classify --data, else 8)", text(), "N"},
       {"samples", "Generated shapes or scenes to train on, or crops in an epoch",
        number_value("192"), "N"},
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

constexpr const char* kSceneSegmenter = "scene_segmenter";

std::string named_network(const cxxopts::ParseResult& arguments) {
  return text_option(arguments, "model")
      .value_or(arguments.count("data") > 0 ? "spunet" : "pointnet2");
}

// The network, if the run takes its scenes in crops. Only PointNet++ on generated rooms, and the
// classifier, take whole clouds.
std::optional<std::string> read_scene_network(Configuration& config,
                                              const cxxopts::ParseResult& arguments) {
  const bool has_data = arguments.count("data") > 0;
  const std::string trained = config.saved().has_value() ? config.saved()->record.model : "";
  const std::string given = named_network(arguments);
  check_network_name(given);
  if (trained != kSceneSegmenter &&
      (text_option(arguments, "task") != "segment" || (!has_data && given == "pointnet2"))) {
    TORCH_CHECK(arguments.count("model") == 0 || given == "pointnet2", "--model ", given,
                " is for --task segment");
    for (const char* option : {"voxel-size", "votes"}) {
      TORCH_CHECK(arguments.count(option) == 0, "--", option,
                  " is for --task segment with --data, or with another --model than pointnet2");
    }
    return std::nullopt;
  }
  TORCH_CHECK(trained != "pointnet2_segmenter", config.file(),
              ": was trained on whole generated rooms, and so takes neither --data nor --model");
  config.choose_model("task", {{"classify", "pointnet2_classifier"}, {"segment", kSceneSegmenter}},
                      "segment");
  for (const char* option : {"multi-scale", "points"}) {
    TORCH_CHECK(arguments.count(option) == 0, "--", option, " is for --task classify");
  }
  return config.text(Part::kModel, "model", given);
}

int64_t read_votes(const cxxopts::ParseResult& arguments) {
  return arguments.count("votes") > 0 ? integer_option(arguments, "votes", 1) : 4;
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
  const bool has_columns = arguments.count("columns") > 0;
  const PredictSettings settings{
      .files = files,
      .columns =
          has_columns ? std::optional(integer_option(arguments, "columns", 3)) : std::nullopt,
      .out = arguments.count("out") > 0 ? std::optional(options.out) : std::nullopt,
      .seed = integer_option(arguments, "seed", 0),
      .amp_dtype = amp_dtype(text_option(arguments, "amp").value_or("off"))};
  if (const std::optional<std::string> network = read_scene_network(config, arguments)) {
    TORCH_CHECK(saved.record.model == kSceneSegmenter, saved.file,
                ": was not written by train_points --task segment");
    SceneModel model({.network = *network,
                      .voxel_size = config.positive(Part::kModel, "voxel-size", 1),
                      .classes = config.inherit("classes", std::vector<std::string>())},
                     options.device);
    saved.load_into(model.network());
    return predict(model, settings, read_votes(arguments)) ? EXIT_SUCCESS : EXIT_FAILURE;
  }
  ModelConfig layout = read_model(config, arguments);
  layout.classes = config.inherit("classes", layout.classes);
  TORCH_CHECK(!layout.classes.empty() && (layout.segments || layout.points > 0), saved.file,
              ": was not written by train_points: its config has no classes or no points");
  PointModel model(layout, options.device);
  saved.load_into(model.network());
  return predict(model, settings) ? EXIT_SUCCESS : EXIT_FAILURE;
}

int run(const cxxopts::ParseResult& arguments) {
  if (arguments.count("predict") > 0) {
    return label_files(arguments);
  }
  TORCH_CHECK(arguments.count("columns") == 0, "--columns is for the .bin scans of --predict");
  at::globalContext().setAllowTF32CuBLAS(true);
  const std::string named = named_network(arguments);
  const bool takes_voxels =
      text_option(arguments, "task") == "segment" && (named == "spunet" || named == "ptv3");
  Trainer trainer(arguments, takes_voxels ? "bf16" : "off");
  Configuration& config = trainer.config();
  const std::optional<std::string> network = read_scene_network(config, arguments);
  const ModelConfig model =
      network.has_value() ? ModelConfig{.segments = true} : read_model(config, arguments);
  const bool has_data = arguments.count("data") > 0;
  TORCH_CHECK(!model.segments || !has_data || network.has_value(), config.file(),
              ": was trained on whole generated rooms, and so takes no --data");
  const int64_t votes = read_votes(arguments);
  const PointSettings settings{
      .data = text_option(arguments, "data"),
      .epochs = config.integer(Part::kSchedule, "epochs", 0, has_data ? 60 : 6),
      .batch_size =
          config.integer(Part::kBatching, "batch-size", 2, has_data && !model.segments ? 32 : 8),
      .samples = config.integer(Part::kData, "samples", 2, 192),
      .learning_rate = config.positive(Part::kSchedule, "lr", 0.002)};
  if (network.has_value()) {
    train_on_scenes(trainer, settings, *network, votes);
  } else {
    (model.segments ? train_segmenter : train_classifier)(trainer, settings, model);
  }
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace offgrid::examples

int main(int argc, char** argv) {
  using namespace offgrid::examples;
  return run_program(declare_options, argc, argv, run);
}
