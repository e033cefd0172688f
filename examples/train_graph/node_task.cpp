// Semi-supervised classification of one graph's nodes, with the recipes of the GCN and GAT papers.
// The test nodes are scored once, with the weights of the best validation epoch.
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

// Rows of 0 and 1 are scaled to add up to 1. Other features are standardised.
Inputs inputs_of(const io::NodeDataset& data, const io::EdgeList& edges, const std::string& model,
                 at::Device device) {
  const Tensor raw = data.features.to(device);
  const bool is_binary = ((raw == 0) | (raw == 1)).all().item<bool>();
  const auto [deviation, mean] = at::std_mean(raw, 0, /*unbiased=*/false);
  return {
      .features = is_binary ? raw / raw.sum(1, /*keepdim=*/true).clamp_min(1)
                            : (raw - mean) / at::where(deviation > 0, deviation, 1),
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

}  // namespace

void classify_nodes(Trainer& trainer, io::NodeDataset data, const GraphSettings& settings,
                    bool directed) {
  constexpr int64_t kGatPatience = 100;
  const int64_t nodes = data.features.size(0);
  TORCH_CHECK(data.classes.size() > 1, data.name, " has fewer than two classes of nodes");
  if (!data.train.defined()) {
    split_at_random(data, trainer.seed());
  }
  const Inputs inputs = inputs_of(data, directed ? data.edges : undirected(data.edges, nodes),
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
        {.name = settings.model,
         .model = &model,
         .optimizer = &optimizer,
         .samples = training.nodes.numel(),
         .batch_size = training.nodes.numel(),
         .epochs = settings.epochs,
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
      trainer.save(model, settings.model,
                   {{"task", "nodes"},
                    {"layers", settings.layers},
                    {"hidden", settings.hidden},
                    {"channels", data.features.size(1)},
                    {"classes", data.classes},
                    {"directed", directed}});
    }
    const at::NoGradGuard no_gradient;
    const train::AutocastGuard autocast = trainer.autocast();
    const Tensor logits = model.forward(inputs);
    return {{"train_accuracy", training.accuracy(logits)},
            {"test_accuracy", test.accuracy(logits)}};
  };
  nlohmann::ordered_json metrics{
      {"data", data.name},       {"nodes", nodes},        {"edges", inputs.plan.num_edges()},
      {"model", settings.model}, {"runs", settings.runs}, {"epochs", settings.epochs}};
  metrics.update(summarise(trainer.repeat(settings.runs, run)));
  trainer.report(metrics);
}

}  // namespace offgrid::examples
