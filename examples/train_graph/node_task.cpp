// Semi-supervised classification of one graph's nodes, with the recipes of the GCN and GAT papers.
// The test nodes are scored once, with the weights of the best validation epoch.
#include <iostream>
#include <utility>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/modules/container/modulelist.h>

#include "offgrid/ops/scatter.h"
#include "offgrid/train/fused_adam.h"

#include "train_graph/layers.h"
#include "train_graph/tasks.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

// Each pair of linked nodes gets one edge each way, with the mean of the weights listed for it.
io::EdgeList undirected(const io::EdgeList& edges, int64_t nodes) {
  const Tensor both = at::cat({edges.edge_index, edges.edge_index.flip(0)}, 1);
  const auto [pairs, numbers] =
      at::_unique(both[1] * nodes + both[0], /*sorted=*/true, /*return_inverse=*/true);
  return {.edge_index = at::stack({pairs % nodes, pairs.floor_divide(nodes)}),
          .weight = edges.weight.defined() ? ops::scatter_mean(edges.weight.repeat(2), numbers)
                                           : Tensor()};
}

// Three fifths of the labelled nodes train, and the rest are shared equally.
void split_at_random(io::NodeDataset& data, int64_t seed) {
  const Tensor labelled = (data.labels >= 0).nonzero().flatten();
  const int64_t count = labelled.numel();
  TORCH_CHECK(count >= 5, data.name, " has ", count, " labelled nodes, too few to split");
  const Tensor order =
      labelled.index({at::randperm(count, at::detail::createCPUGenerator(seed), at::kLong)});
  data.train = order.slice(0, 0, count * 3 / 5);
  data.validation = order.slice(0, count * 3 / 5, count * 4 / 5);
  data.test = order.slice(0, count * 4 / 5);
}

struct Inputs {
  Tensor features;
  Tensor words;  // for bags of words: where the flattened features are not 0
  ops::GraphPlan plan;
  Tensor edge_weight;  // may be undefined

  // Drawing a random number for each 0 would be most of a step's work.
  [[nodiscard]] Tensor dropped(double rate, bool trains) const {
    if (!trains || !words.defined()) {
      return at::dropout(features, rate, trains);
    }
    Tensor result = at::zeros_like(features);
    result.view(-1).index_copy_(
        0, words, at::dropout(features.view(-1).index_select(0, words), rate, trains));
    return result;
  }
};

// With the statistics of the graph that the weights were trained on, if there are weights.
Tensor standardised(Configuration& config, const Tensor& raw) {
  const auto inherit = [&](const char* key, const Tensor& found) {
    const Tensor own = found.cpu().contiguous();
    const auto values = config.inherit(
        key, std::vector(own.const_data_ptr<float>(), own.const_data_ptr<float>() + own.numel()));
    return at::tensor(values).to(raw.device());
  };
  const auto [deviation, mean] = at::std_mean(raw, 0, /*unbiased=*/false);
  const Tensor centred = raw - inherit("feature_mean", mean);
  return centred / inherit("feature_deviation", at::where(deviation > 0, deviation, 1));
}

// Rows of 0 and 1 are scaled to add up to 1. Other features are standardised.
Inputs inputs_of(Configuration& config, const io::NodeDataset& data, const io::EdgeList& edges,
                 const std::string& model, at::Device device) {
  const Tensor raw = data.features.to(device);
  const bool has_only_bits = ((raw == 0) | (raw == 1)).all().item<bool>();
  const bool is_binary = config.inherit("binary_features", has_only_bits);
  TORCH_CHECK(has_only_bits || !is_binary, config.file(),
              ": was trained on features of 0 and 1, but ", data.name, " has other values");
  return {
      .features =
          is_binary ? raw / raw.sum(1, /*keepdim=*/true).clamp_min(1) : standardised(config, raw),
      .words = is_binary ? raw.flatten().nonzero().flatten() : Tensor(),
      .plan = ops::GraphPlan(edges.edge_index.to(device), raw.size(0),
                             needs_self_loops(model) ? ops::Loops::kPlan : ops::Loops::kSkip),
      .edge_weight = model == "gcn" && edges.weight.defined() ? edges.weight.to(device) : Tensor()};
}

class NodeClassifier : public torch::nn::Module {
 public:
  NodeClassifier(const GraphSettings& settings, int64_t channels, int64_t classes)
      : is_gat_(settings.model == "gat"), dropout_(is_gat_ ? 0.6 : 0.5) {
    auto convs = register_module("convs", torch::nn::ModuleList());
    for (int64_t layer = 0; layer < settings.layers; ++layer) {
      const bool is_last = layer + 1 == settings.layers;
      convs_.push_back(make_layer({.model = settings.model,
                                   .in_channels = layer == 0 ? channels : settings.hidden,
                                   .out_channels = is_last ? classes : settings.hidden,
                                   .is_last = is_last,
                                   .has_fixed_graph = true,
                                   .attention_dropout = dropout_}));
      convs->push_back(convs_.back().ptr());
    }
  }

  // Float32 logits.
  Tensor forward(const Inputs& inputs) {
    Tensor x = inputs.dropped(dropout_, is_training());
    for (torch::nn::AnyModule& conv : convs_) {
      if (&conv != &convs_.front()) {
        x = at::dropout(is_gat_ ? at::elu(x) : x.relu(), dropout_, is_training());
      }
      x = inputs.edge_weight.defined() ? conv.forward(x, inputs.plan, inputs.edge_weight)
                                       : conv.forward(x, inputs.plan);
    }
    return x.to(at::kFloat);
  }

  // GCN's recipe decays only the first layer.
  [[nodiscard]] std::vector<torch::optim::OptimizerParamGroup> groups(
      const GraphSettings& settings) const {
    std::vector<torch::optim::OptimizerParamGroup> groups;
    for (const torch::nn::AnyModule& conv : convs_) {
      auto options = std::make_unique<torch::optim::AdamOptions>(settings.learning_rate);
      options->weight_decay(groups.empty() || settings.model != "gcn" ? 5e-4 : 0);
      groups.emplace_back(conv.ptr()->parameters(), std::move(options));
    }
    return groups;
  }

 private:
  bool is_gat_;
  double dropout_;
  std::vector<torch::nn::AnyModule> convs_;
};

// Some nodes, and their labels.
struct Subset {
  Tensor nodes;
  Tensor labels;

  Subset(const io::NodeDataset& data, const Tensor& members, at::Device device)
      : nodes(members.to(device)), labels(data.labels.index({members}).to(device)) {}

  [[nodiscard]] Tensor loss(const Tensor& logits) const {
    return at::cross_entropy_loss(logits.index_select(0, nodes), labels);
  }
  [[nodiscard]] double accuracy(const Tensor& logits) const {
    return logits.index_select(0, nodes).argmax(1).eq(labels).mean(at::kDouble).item<double>();
  }
};

// Gives the nodes the classes that the weights were trained with, and on the same data their split.
void match_model(Configuration& config, io::NodeDataset& data, int64_t seed) {
  config.require("task", "nodes");
  config.require("channels", data.features.size(1));
  std::vector<int64_t> outputs = config.match_classes("classes", data.classes);
  TORCH_CHECK(data.classes.size() > 1, data.name, " has fewer than two classes of nodes");
  outputs.push_back(-1);  // where the index -1, for no label, leads
  data.labels = at::tensor(outputs).index({data.labels});
  if (!data.train.defined()) {
    if (config.has_seen_data()) {
      seed = config.trained_with<int64_t>("split_seed").value_or(seed);
    }
    config.set("split_seed", seed);
    split_at_random(data, seed);
  }
}

}  // namespace

void classify_nodes(Trainer& trainer, io::NodeDataset data, const GraphSettings& settings,
                    bool directed) {
  constexpr int64_t kGatPatience = 100;
  const int64_t nodes = data.features.size(0);
  if (data.dropped_edges > 0 && trainer.is_leader()) {
    std::cerr << data.name << ": left out " << data.dropped_edges
              << " citations that name an absent paper\n";
  }
  match_model(trainer.config(), data, trainer.seed());
  const Inputs inputs =
      inputs_of(trainer.config(), data, directed ? data.edges : undirected(data.edges, nodes),
                settings.model, trainer.device());
  const Subset training(data, data.train, trainer.device());
  const Subset validation(data, data.validation, trainer.device());
  const Subset test(data, data.test, trainer.device());

  const auto run = [&](int64_t number) -> nlohmann::json {
    at::manual_seed(trainer.seed() + number);
    NodeClassifier model(settings, data.features.size(1), std::ssize(data.classes));
    model.to(trainer.device());
    train::FusedAdam optimizer(model.groups(settings));
    // Every process trains on the whole graph, with dropout of its own.
    trainer.fit(
        {.model = &model,
         .optimizer = &optimizer,
         .samples = training.nodes.numel(),
         .batch_size = training.nodes.numel(),
         .epochs = settings.epochs,
         .learning_rate = [&](int64_t, int64_t) { return settings.learning_rate; },
         .loss = [&](const Tensor&, int64_t) { return training.loss(model.forward(inputs)); },
         .steady_from = 0,
         .validate =
             [&] {
               const Tensor logits = model.forward(inputs);
               return Validation{validation.loss(logits).item<double>(),
                                 validation.accuracy(logits)};
             },
         .patience = settings.model == "gat" ? kGatPatience : settings.epochs});
    if (number + 1 == settings.runs) {
      trainer.save(model);
    }
    const at::NoGradGuard no_gradient;
    const train::AutocastGuard autocast = trainer.autocast();
    const Tensor logits = model.forward(inputs);
    return {{"train_accuracy", training.accuracy(logits)},
            {"test_accuracy", test.accuracy(logits)}};
  };
  nlohmann::ordered_json metrics{{"data", data.name},
                                 {"nodes", nodes},
                                 {"edges", inputs.plan.num_edges()},
                                 {"dropped_edges", data.dropped_edges},
                                 {"model", settings.model},
                                 {"runs", settings.runs},
                                 {"epochs", settings.epochs}};
  metrics.update(summarise(trainer.repeat(settings.runs, run), "accuracy", "accuracies"));
  trainer.report(metrics);
}

}  // namespace offgrid::examples
