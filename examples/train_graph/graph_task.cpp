// Every fold trains for the same fixed number of epochs and is tested once, at the end, so nothing
// is chosen on the test graphs.
#include <algorithm>
#include <array>
#include <iostream>

#include <ATen/ATen.h>

#include "offgrid/nn/shared_statistics.h"
#include "offgrid/train/fused_adam.h"

#include "train_graph/classifier.h"
#include "train_graph/padded_batches.h"
#include "train_graph/tasks.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

// The accuracy, or the mean absolute error of each target.
Tensor scores(const Trainer& trainer, GraphClassifier& model, const GraphSet& set,
              std::span<const int64_t> members, size_t batch_size) {
  const c10::InferenceMode inference;
  const train::AutocastGuard autocast = trainer.autocast();
  std::vector<Tensor> rows;
  for (size_t first = 0; first < members.size(); first += batch_size) {
    const Batch batch =
        join(set, members.subspan(first, std::min(batch_size, members.size() - first)),
             trainer.device());
    const Tensor output = model.forward(batch);
    rows.push_back(set.targets > 0 ? (output - batch.labels).abs()
                                   : output.argmax(1).eq(batch.labels).unsqueeze(1));
  }
  return at::cat(rows).cpu().to(at::kDouble).sum(0) / std::ssize(members);
}

// Gives the set the classes and the input channels that the weights were trained with.
void match_model(Configuration& config, GraphSet& set) {
  config.require("task", set.targets > 0 ? "graph regression" : "graphs");
  config.require("attributes", set.attributes);
  const auto node_labels = config.inherit("node_labels", set.node_labels);
  TORCH_CHECK(node_labels.size() == set.node_labels.size(), config.file(), ": was trained with ",
              node_labels.size(), " columns of node labels, but ", set.name, " has ",
              set.node_labels.size());
  if (const std::vector<int64_t> unknown = use_node_labels(set, node_labels); !unknown.empty()) {
    std::cerr << set.name << ": " << config.file() << " has no channel for the node labels "
              << c10::Join(", ", unknown) << ", so those nodes count as unlabelled\n";
  }
  if (set.targets > 0) {
    config.require("targets", set.targets);
    return;
  }
  const std::vector<int64_t> outputs = config.match_classes("class_labels", set.class_labels);
  for (Graph& graph : set.graphs) {
    graph.label = outputs[graph.label];
  }
  TORCH_CHECK(set.class_labels.size() > 1, set.name, " has only one class of graphs");
}

// Which graphs are tested: {the seed of the folds, their number as in --folds, the test fold}.
using Split = std::array<int64_t, 3>;

// On their own data, weights have been trained on all graphs but those that they held out.
std::optional<Split> inherited_split(const Configuration& config, int64_t folds) {
  const std::optional<Split> split = config.trained_with<Split>("split");
  if (!split.has_value() || !config.has_seen_data() ||
      (config.resumes() && config.trained_with<bool>("split_is_inherited") != true)) {
    return std::nullopt;
  }
  const auto [seed, trained_folds, fold] = *split;
  TORCH_CHECK(0 <= fold && fold < trained_folds, config.file(), ": its split is malformed");
  if (folds > 1) {
    config.check_option("folds", folds, trained_folds);
    std::cerr << config.file() << " was trained on the other folds, so only fold " << fold + 1
              << " is tested\n";
  }
  return split;
}

void fit(Trainer& trainer, GraphClassifier& model, const GraphSet& set, const Tensor& training,
         const GraphSettings& settings, int64_t batch_size) {
  std::optional<PaddedBatches> padded;
  if (trainer.device().is_cuda() &&
      PaddedBatches::are_worthwhile(set, batch_size, settings.hidden)) {
    padded.emplace(set, batch_size, trainer.device());
  }
  const Tensor pool = padded.has_value() ? training.to(trainer.device()) : training;
  const auto loss = [&](const Tensor& members, int64_t /*step*/) {
    const Tensor chosen = pool.index_select(0, members);
    const Batch batch = padded.has_value()
                            ? padded->join(chosen)
                            : join(set, std::span(chosen.const_data_ptr<int64_t>(), chosen.numel()),
                                   trainer.device());
    return model.loss(batch);
  };
  nn::share_batch_statistics(model, trainer.batch_group());
  train::FusedAdam optimizer(model.parameters());
  trainer.fit({.model = &model,
               .optimizer = &optimizer,
               .samples = training.numel(),
               .batch_size = batch_size,
               .epochs = settings.epochs,
               .learning_rate = warm_cosine(settings.learning_rate, 0),
               .loss = loss,
               .steady_from = padded.has_value() ? std::optional<int64_t>(0) : std::nullopt});
}

}  // namespace

void learn_graphs(Trainer& trainer, GraphSet set, const GraphSettings& settings,
                  const WholeGraphSettings& whole) {
  Configuration& config = trainer.config();
  match_model(config, set);
  const int64_t graphs = std::ssize(set.graphs);
  TORCH_CHECK(graphs > 1, set.name, " has only one graph");
  TORCH_CHECK(whole.folds <= graphs, "--folds is ", whole.folds, ", but ", set.name, " has only ",
              graphs, " graphs");
  const std::optional<Split> inherited = inherited_split(config, whole.folds);
  config.set("split_is_inherited", inherited.has_value());
  const int64_t tested_folds = inherited.has_value() ? 1 : whole.folds;
  const int64_t count = settings.runs * tested_folds;
  const std::string score = set.targets > 0 ? "mae" : "accuracy";
  const auto run = [&](int64_t number) -> nlohmann::json {
    const Split split = inherited.value_or(
        Split{trainer.seed() + number / whole.folds, whole.folds, number % whole.folds});
    config.set("split", split);
    const auto [seed, fold_count, fold] = split;
    std::mt19937_64 random(seed);
    const auto folds = stratified_folds(set, fold_count > 1 ? fold_count : 10, random);
    const std::vector<int64_t>& test = folds[fold];
    std::vector<int64_t> training;
    for (const std::vector<int64_t>& other : folds) {
      if (&other != &test) {
        training.insert(training.end(), other.begin(), other.end());
      }
    }
    at::manual_seed(trainer.seed() + number);
    GraphClassifier model({settings.model, settings.layers, settings.hidden, whole.pool}, set,
                          training);
    model.to(trainer.device());
    fit(trainer, model, set, at::tensor(training), settings, whole.batch_size);
    if (number + 1 == count) {
      trainer.save(model);
    }
    const Tensor tested = scores(trainer, model, set, test, whole.batch_size);
    return {{"train_" + score,
             scores(trainer, model, set, training, whole.batch_size).mean().item<double>()},
            {"test_" + score, tested.mean().item<double>()},
            {"by_target", std::vector(tested.const_data_ptr<double>(),
                                      tested.const_data_ptr<double>() + tested.numel())}};
  };
  const std::vector<nlohmann::json> results = trainer.repeat(count, run);
  nlohmann::ordered_json metrics{{"data", set.name},        {"graphs", graphs},
                                 {"model", settings.model}, {"folds", tested_folds},
                                 {"runs", settings.runs},   {"epochs", settings.epochs}};
  metrics.update(summarise(results, score, set.targets > 0 ? "maes" : "accuracies"));
  for (int64_t target = 0; target < set.targets; ++target) {
    double sum = 0;
    for (const nlohmann::json& result : results) {
      sum += result.at("by_target").at(target).get<double>();
    }
    metrics["test_mae_by_target"].push_back(sum / static_cast<double>(count));
  }
  trainer.report(metrics);
}

}  // namespace offgrid::examples
