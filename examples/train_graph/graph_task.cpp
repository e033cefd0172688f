// Every fold trains for the same fixed number of epochs and is tested once, at the end, so nothing
// is chosen on the test graphs.
#include <algorithm>

#include <ATen/ATen.h>

#include "offgrid/train/fused_adam.h"

#include "train_graph/classifier.h"
#include "train_graph/padded_batches.h"
#include "train_graph/tasks.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

double accuracy(const Trainer& trainer, GraphClassifier& model, const GraphSet& set,
                std::span<const int64_t> members, size_t batch_size) {
  const c10::InferenceMode inference;
  const train::AutocastGuard autocast = trainer.autocast();
  double correct = 0;
  for (size_t first = 0; first < members.size(); first += batch_size) {
    const Batch batch =
        join(set, members.subspan(first, std::min(batch_size, members.size() - first)),
             trainer.device());
    correct += (model.forward(batch).argmax(1) == batch.labels).sum().item<double>();
  }
  return correct / static_cast<double>(members.size());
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
    return at::cross_entropy_loss(model.forward(batch).to(at::kFloat), batch.labels);
  };
  train::FusedAdam optimizer(model.parameters());
  trainer.fit({.name = settings.model,
               .model = &model,
               .optimizer = &optimizer,
               .samples = training.numel(),
               .batch_size = batch_size,
               .epochs = settings.epochs,
               .learning_rate = warm_cosine(settings.learning_rate, 0),
               .loss = loss,
               .steady_from = padded.has_value() ? std::optional<int64_t>(0) : std::nullopt});
}

}  // namespace

void classify_graphs(Trainer& trainer, const GraphSet& set, const GraphSettings& settings,
                     const WholeGraphSettings& whole) {
  const int64_t graphs = std::ssize(set.graphs);
  TORCH_CHECK(set.class_labels.size() > 1, set.name, " has only one class of graphs");
  TORCH_CHECK(whole.folds <= graphs, "--folds is ", whole.folds, ", but ", set.name, " has only ",
              graphs, " graphs");
  const int64_t count = settings.runs * whole.folds;
  const auto run = [&](int64_t number) -> nlohmann::json {
    std::mt19937_64 random(trainer.seed() + number / whole.folds);
    const auto folds = stratified_folds(set, whole.folds > 1 ? whole.folds : 10, random);
    const std::vector<int64_t>& test = folds[number % whole.folds];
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
      trainer.save(model, settings.model,
                   {{"task", "graphs"},
                    {"layers", settings.layers},
                    {"hidden", settings.hidden},
                    {"pool", whole.pool},
                    {"class_labels", set.class_labels},
                    {"node_labels", set.node_labels},
                    {"attributes", set.attributes}});
    }
    return {{"train_accuracy", accuracy(trainer, model, set, training, whole.batch_size)},
            {"test_accuracy", accuracy(trainer, model, set, test, whole.batch_size)}};
  };
  nlohmann::ordered_json metrics{{"data", set.name},        {"graphs", graphs},
                                 {"model", settings.model}, {"folds", whole.folds},
                                 {"runs", settings.runs},   {"epochs", settings.epochs}};
  metrics.update(summarise(trainer.repeat(count, run)));
  trainer.report(metrics);
}

}  // namespace offgrid::examples
