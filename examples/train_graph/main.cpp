// Graph classification with GIN and scatter pooling. Every fold trains for the same fixed number of
// epochs and is tested once, at the end, so nothing is chosen on the test graphs.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <filesystem>
#include <iostream>
#include <numbers>
#include <optional>

#include <nlohmann/json.hpp>
#include <torch/optim/adam.h>
#include <torch/utils.h>

#include "offgrid/runtime.h"

#include "common/command_line.h"
#include "common/json_text.h"
#include "common/learning_curve.h"
#include "common/progress.h"
#include "common/weights.h"
#include "train_graph/classifier.h"

namespace offgrid::examples {
namespace {

namespace fs = std::filesystem;

struct Settings {
  ClassifierOptions model;
  at::Device device;
  int64_t epochs;
  int64_t batch_size;
  int64_t folds;
  int64_t seed;
  double learning_rate;
  std::optional<fs::path> out;
};

cxxopts::Options declare_options() {
  cxxopts::Options options("train_graph", "Classifies graphs with GIN and scatter pooling.");
  const auto text = [] { return cxxopts::value<std::string>(); };
  options.add_options(
      "", {{"data", "A folder in the TU format (default: generated graphs)", text(), "DIR"},
           {"folds", "Folds of cross-validation; 1 holds out a tenth", number_value("1"), "N"},
           {"epochs", "Passes over the training graphs", number_value("40"), "N"},
           {"batch-size", "Graphs in a step", number_value("32"), "N"},
           {"layers", "GIN layers", number_value("3"), "N"},
           {"hidden", "Channels of a layer", number_value("64"), "N"},
           {"pool", "sum, mean or max", text()->default_value("sum"), "NAME"},
           {"lr", "Adam's first learning rate", number_value("0.003"), "X"},
           {"seed", "Seeds the data, folds and weights", number_value("0"), "N"},
           {"out", "Write model.safetensors and loss.svg here", text(), "DIR"}});
  return options;
}

Settings read_settings(const cxxopts::ParseResult& arguments) {
  Settings settings{.model = {.layers = integer_option(arguments, "layers", 1),
                              .hidden = integer_option(arguments, "hidden", 1),
                              .pool = arguments["pool"].as<std::string>()},
                    .device = chosen_device(arguments),
                    .epochs = integer_option(arguments, "epochs", 1),
                    .batch_size = integer_option(arguments, "batch-size", 1),
                    .folds = integer_option(arguments, "folds", 1),
                    .seed = integer_option(arguments, "seed", 0),
                    .learning_rate = positive_option(arguments, "lr")};
  const std::string& pool = settings.model.pool;
  TORCH_CHECK(pool == "sum" || pool == "mean" || pool == "max",
              "--pool must be sum, mean or max, but is '", pool, "'");
  if (arguments.count("out") > 0) {
    settings.out = arguments["out"].as<std::string>();
  }
  return settings;
}

// Batches of nearly equal size, since a tiny last one would upset BatchNorm.
std::vector<std::span<const int64_t>> batches_of(std::span<const int64_t> members, int64_t size) {
  const size_t count = (members.size() - 1) / size + 1;
  std::vector<std::span<const int64_t>> batches;
  for (size_t i = 0; i < count; ++i) {
    const size_t begin = members.size() * i / count;
    batches.push_back(members.subspan(begin, members.size() * (i + 1) / count - begin));
  }
  return batches;
}

// Returns the mean loss of each epoch.
std::vector<double> train(GraphClassifier& model, const GraphSet& set, std::vector<int64_t> members,
                          const Settings& settings, const std::string& task,
                          std::mt19937_64& random) {
  torch::optim::Adam optimizer(model.parameters(), settings.learning_rate);
  std::vector<double> losses;
  for (int64_t epoch = 0; epoch < settings.epochs; ++epoch) {
    const double progress = static_cast<double>(epoch) / static_cast<double>(settings.epochs);
    optimizer.param_groups().front().options().set_lr(
        settings.learning_rate * (1 + std::cos(std::numbers::pi * progress)) / 2);
    std::ranges::shuffle(members, random);
    const at::Tensor total = at::zeros({}, settings.device);
    for (const auto graphs : batches_of(members, settings.batch_size)) {
      const Batch batch = join(set, graphs, settings.device);
      const at::Tensor loss = at::cross_entropy_loss(model.forward(batch), batch.labels);
      optimizer.zero_grad();
      loss.backward();
      optimizer.step();
      total.add_(loss.detach(), std::ssize(graphs));
    }
    losses.push_back(total.item<double>() / static_cast<double>(members.size()));
    TORCH_CHECK(std::isfinite(losses.back()), "the loss became ", losses.back(), " in epoch ",
                epoch + 1, "; try a lower --lr");
    show_progress(task, epoch + 1, settings.epochs, "loss " + std::to_string(losses.back()));
  }
  return losses;
}

double accuracy(GraphClassifier& model, const GraphSet& set, std::span<const int64_t> members,
                const Settings& settings) {
  const c10::InferenceMode inference;
  model.eval();
  double correct = 0;
  for (const auto graphs : batches_of(members, settings.batch_size)) {
    const Batch batch = join(set, graphs, settings.device);
    correct += (model.forward(batch).argmax(1) == batch.labels).sum().item<double>();
  }
  return correct / static_cast<double>(members.size());
}

// What it takes to build the model again and to read its inputs and outputs.
std::map<std::string, std::string> describe(const GraphSet& set, const Settings& settings) {
  const nlohmann::json config{{"layers", settings.model.layers}, {"hidden", settings.model.hidden},
                              {"pool", settings.model.pool},     {"class_labels", set.class_labels},
                              {"node_labels", set.node_labels},  {"attributes", set.attributes}};
  return {{"format_version", "1"}, {"model", "gin"}, {"config", config.dump()}};
}

int cross_validate(const cxxopts::ParseResult& arguments) {
  const auto started = std::chrono::steady_clock::now();
  const Settings settings = read_settings(arguments);
  torch::manual_seed(settings.seed);
  std::mt19937_64 random(settings.seed);
  const GraphSet set = arguments.count("data") > 0
                           ? graphs_of(io::read_tu_dataset(arguments["data"].as<std::string>()))
                           : generate_graphs(random);
  const int64_t graphs = std::ssize(set.graphs);
  TORCH_CHECK(set.class_labels.size() > 1, set.name, " has only one class of graphs");
  TORCH_CHECK(settings.folds <= graphs, "--folds is ", settings.folds, ", but ", set.name,
              " has only ", graphs, " graphs");
  if (settings.out.has_value()) {
    fs::create_directories(*settings.out);
  }

  const auto folds = stratified_folds(set, settings.folds > 1 ? settings.folds : 10, random);
  std::vector<std::vector<double>> losses;
  std::vector<double> train_accuracies;
  std::vector<double> test_accuracies;
  for (int64_t fold = 0; fold < settings.folds; ++fold) {
    std::vector<int64_t> training;
    for (const std::vector<int64_t>& other : folds) {
      if (&other != &folds[fold]) {
        training.insert(training.end(), other.begin(), other.end());
      }
    }
    GraphClassifier model(settings.model, set, training);
    model.to(settings.device);
    const std::string task = c10::str("fold ", fold + 1, "/", settings.folds, ", epoch");
    losses.push_back(train(model, set, training, settings, task, random));
    train_accuracies.push_back(accuracy(model, set, training, settings));
    test_accuracies.push_back(accuracy(model, set, folds[fold], settings));
    synchronize();
    if (settings.out.has_value() && fold + 1 == settings.folds) {
      save_weights(model, *settings.out / "model.safetensors", describe(set, settings));
      draw_learning_curve(*settings.out / "loss.svg", losses);
      std::cerr << "wrote model.safetensors and loss.svg to " << settings.out->string() << '\n';
    }
  }

  const at::Tensor tested = at::tensor(test_accuracies, at::kDouble);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - started;
  const nlohmann::ordered_json metrics{
      {"data", set.name},
      {"graphs", graphs},
      {"device", settings.device.str()},
      {"folds", settings.folds},
      {"epochs", settings.epochs},
      {"train_accuracy", at::tensor(train_accuracies, at::kDouble).mean().item<double>()},
      {"test_accuracy", tested.mean().item<double>()},
      {"test_accuracy_std", tested.std(/*unbiased=*/false).item<double>()},
      {"fold_accuracies", test_accuracies},
      {"seconds", elapsed.count()}};
  std::cout << to_text(metrics) << '\n';
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace offgrid::examples

int main(int argc, char** argv) {
  using namespace offgrid::examples;
  return run_program(declare_options, argc, argv, cross_validate);
}
