// Classifies or regresses on the graphs of a set, or classifies the nodes of one graph.
#include <cstdlib>

#include <ATen/ATen.h>

#include "common/fingerprint.h"
#include "train_graph/layers.h"
#include "train_graph/tasks.h"

namespace offgrid::examples {
namespace {

cxxopts::Options declare_options() {
  cxxopts::Options options(
      "train_graph",
      "Learns the labels or values of a set's graphs, or the labels of one graph's nodes.");
  const auto text = [] { return cxxopts::value<std::string>(); };
  options.add_options(
      "",
      {{"data", "A folder in the TU, LINQS or edge-list layout (default: generated graphs)", text(),
        "DIR"},
       {"model", "gcn, sage, gat or gin (default: gin for graphs, gcn for nodes)", text(), "NAME"},
       {"runs", "Seeds to average over", number_value("1"), "N"},
       {"epochs", "Passes over the data (default: 40; for nodes 200, or 1000 with gat)", text(),
        "N"},
       {"layers", "Graph layers (default: 3; for nodes 2)", text(), "N"},
       {"hidden", "Channels of a layer (default: 64; for nodes 16, or 64 with gat)", text(), "N"},
       {"lr", "Adam's learning rate (default: 0.003; for nodes 0.01, or 0.005 with gat)", text(),
        "X"},
       {"folds", "Graphs: folds of cross-validation; 1 holds out a tenth", number_value("1"), "N"},
       {"batch-size", "Graphs: how many in a step", number_value("32"), "N"},
       {"pool", "Graphs: sum, mean or max", text()->default_value("sum"), "NAME"},
       {"directed", "Nodes: do not add each edge's reverse"},
       {"edge-weights", "Nodes: whether the edge list has weights: yes, no or auto",
        text()->default_value("auto"), "NAME"}});
  add_run_options(options, "runs/graph");
  return options;
}

GraphSettings read_settings(Configuration& config, bool for_nodes) {
  const std::string model = config.choose_model(
      "model", {{"gcn", "gcn"}, {"sage", "sage"}, {"gat", "gat"}, {"gin", "gin"}},
      for_nodes ? "gcn" : "gin");
  GraphSettings usual{.layers = 3, .hidden = 64, .epochs = 40, .learning_rate = 0.003};
  if (for_nodes) {
    usual = model == "gat"
                ? GraphSettings{.layers = 2, .hidden = 64, .epochs = 1000, .learning_rate = 0.005}
                : GraphSettings{.layers = 2, .hidden = 16, .epochs = 200, .learning_rate = 0.01};
  }
  return {.model = model,
          .layers = config.integer(Part::kModel, "layers", 1, usual.layers),
          .hidden = config.integer(Part::kModel, "hidden", 1, usual.hidden),
          .epochs = config.integer(Part::kSchedule, "epochs", 0, usual.epochs),
          .runs = config.integer(Part::kSchedule, "runs", 1, 1),
          .learning_rate = config.positive(Part::kSchedule, "lr", usual.learning_rate)};
}

io::NodeDataset read_nodes(Configuration& config, const std::string& folder, bool uses_weights) {
  const std::string weights = config.text(Part::kData, "edge-weights", "auto");
  TORCH_CHECK(weights == "yes" || weights == "no" || weights == "auto",
              "--edge-weights must be yes, no or auto, but is '", weights, "'");
  io::EdgeWeights rule = weights == "yes" ? io::EdgeWeights::kPresent : io::EdgeWeights::kIfPresent;
  if (weights == "no" || !uses_weights) {
    rule = io::EdgeWeights::kNone;
  }
  io::NodeDataset data;
  try {
    data = io::read_node_dataset(folder, rule);
  } catch (const c10::Error& error) {
    const std::string cause = error.what_without_backtrace();
    TORCH_CHECK(false, cause,
                cause.find("EdgeWeights") != std::string::npos
                    ? "\nIn train_graph, that is --edge-weights no, or --edge-weights yes."
                    : "");
  }
  Fingerprint fingerprint;
  for (const at::Tensor& part : {data.features, data.labels, data.edges.edge_index,
                                 data.edges.weight, data.train, data.validation, data.test}) {
    fingerprint.add(part);
  }
  config.use_data(data.name, fingerprint.add(c10::Join("\n", data.classes)).text());
  return data;
}

GraphSet read_graphs(Configuration& config, const std::string& folder) {
  const io::TuDataset data = io::read_tu_dataset(folder);
  Fingerprint fingerprint;
  for (const at::Tensor& part :
       {data.edge_index, data.graph_of_node, data.node_labels, data.node_attributes,
        data.graph_labels.defined() ? data.graph_labels : data.graph_attributes}) {
    fingerprint.add(part);
  }
  config.use_data(data.name, fingerprint.text());
  return graphs_of(data);
}

int run(const cxxopts::ParseResult& arguments) {
  Trainer trainer(arguments);
  Configuration& config = trainer.config();
  const std::optional<std::string> data = text_option(arguments, "data");
  const bool for_nodes = data.has_value() && io::is_node_dataset(*data);
  const GraphSettings settings = read_settings(config, for_nodes);
  if (for_nodes) {
    for (const char* name : {"folds", "batch-size", "pool"}) {
      TORCH_CHECK(arguments.count(name) == 0, "--", name, " is for sets of graphs, but ", *data,
                  " holds one graph");
    }
    classify_nodes(trainer, read_nodes(config, *data, settings.model == "gcn"), settings,
                   config.flag(Part::kModel, "directed"));
    return EXIT_SUCCESS;
  }
  TORCH_CHECK(arguments.count("edge-weights") == 0, "--edge-weights is for one graph's edge list");
  const WholeGraphSettings whole{.pool = config.text(Part::kModel, "pool", "sum"),
                                 .batch_size = config.integer(Part::kBatching, "batch-size", 1, 32),
                                 .folds = config.integer(Part::kBatching, "folds", 1, 1)};
  TORCH_CHECK(whole.pool == "sum" || whole.pool == "mean" || whole.pool == "max",
              "--pool must be sum, mean or max, but is '", whole.pool, "'");
  std::mt19937_64 random(trainer.seed());
  GraphSet set = data.has_value() ? read_graphs(config, *data) : generate_graphs(random);
  if (!data.has_value()) {
    config.use_generated_data();
  }
  if (needs_self_loops(settings.model)) {
    add_self_loops(set);
  }
  learn_graphs(trainer, std::move(set), settings, whole);
  return EXIT_SUCCESS;
}

}  // namespace

nlohmann::ordered_json summarise(const std::vector<nlohmann::json>& results,
                                 const std::string& score, const std::string& plural) {
  const auto column = [&](const std::string& key) {
    std::vector<double> values(results.size());
    std::ranges::transform(results, values.begin(), [&](const nlohmann::json& result) {
      return result.at(key).get<double>();
    });
    return values;
  };
  const std::string train = "train_" + score;
  const std::string test = "test_" + score;
  const at::Tensor tested = at::tensor(column(test), at::kDouble);
  return {{train, at::tensor(column(train), at::kDouble).mean().item<double>()},
          {test, tested.mean().item<double>()},
          {test + "_std", tested.std(/*unbiased=*/false).item<double>()},
          {"test_" + plural, column(test)}};
}

}  // namespace offgrid::examples

int main(int argc, char** argv) {
  using namespace offgrid::examples;
  return run_program(declare_options, argc, argv, run);
}
