// Classifies the graphs of a set, or the nodes of one graph.
#include <cstdlib>

#include <ATen/ATen.h>

#include "train_graph/layers.h"
#include "train_graph/tasks.h"

namespace offgrid::examples {
namespace {

cxxopts::Options declare_options() {
  cxxopts::Options options("train_graph",
                           "Classifies the graphs of a set, or the nodes of one graph.");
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
       {"directed", "Nodes: do not add each edge's reverse"}});
  add_run_options(options, "runs/graph");
  return options;
}

GraphSettings read_settings(const cxxopts::ParseResult& arguments, bool for_nodes) {
  const std::string model = text_option(arguments, "model").value_or(for_nodes ? "gcn" : "gin");
  TORCH_CHECK(model == "gcn" || model == "sage" || model == "gat" || model == "gin",
              "--model must be gcn, sage, gat or gin, but is '", model, "'");
  GraphSettings usual{.layers = 3, .hidden = 64, .epochs = 40, .learning_rate = 0.003};
  if (for_nodes) {
    usual = model == "gat"
                ? GraphSettings{.layers = 2, .hidden = 64, .epochs = 1000, .learning_rate = 0.005}
                : GraphSettings{.layers = 2, .hidden = 16, .epochs = 200, .learning_rate = 0.01};
  }
  return {.model = model,
          .layers = integer_or(arguments, "layers", 1, usual.layers),
          .hidden = integer_or(arguments, "hidden", 1, usual.hidden),
          .epochs = integer_or(arguments, "epochs", 0, usual.epochs),
          .runs = integer_option(arguments, "runs", 1),
          .learning_rate = positive_or(arguments, "lr", usual.learning_rate)};
}

int run(const cxxopts::ParseResult& arguments) {
  Trainer trainer{RunOptions(arguments)};
  const std::optional<std::string> data = text_option(arguments, "data");
  if (data.has_value() && io::is_node_dataset(*data)) {
    for (const char* name : {"folds", "batch-size", "pool"}) {
      TORCH_CHECK(arguments.count(name) == 0, "--", name, " is for sets of graphs, but ", *data,
                  " holds one graph");
    }
    classify_nodes(trainer, io::read_node_dataset(*data), read_settings(arguments, true),
                   arguments["directed"].as<bool>());
    return EXIT_SUCCESS;
  }
  const WholeGraphSettings whole{.pool = arguments["pool"].as<std::string>(),
                                 .batch_size = integer_option(arguments, "batch-size", 1),
                                 .folds = integer_option(arguments, "folds", 1)};
  TORCH_CHECK(whole.pool == "sum" || whole.pool == "mean" || whole.pool == "max",
              "--pool must be sum, mean or max, but is '", whole.pool, "'");
  std::mt19937_64 random(trainer.seed());
  GraphSet set = data.has_value() ? graphs_of(io::read_tu_dataset(*data)) : generate_graphs(random);
  const GraphSettings settings = read_settings(arguments, false);
  if (needs_self_loops(settings.model)) {
    add_self_loops(set);
  }
  classify_graphs(trainer, set, settings, whole);
  return EXIT_SUCCESS;
}

}  // namespace

nlohmann::ordered_json summarise(const std::vector<nlohmann::json>& results) {
  const auto column = [&](const char* key) {
    std::vector<double> values(results.size());
    std::ranges::transform(results, values.begin(), [&](const nlohmann::json& result) {
      return result.at(key).get<double>();
    });
    return values;
  };
  const at::Tensor tested = at::tensor(column("test_accuracy"), at::kDouble);
  return {
      {"train_accuracy", at::tensor(column("train_accuracy"), at::kDouble).mean().item<double>()},
      {"test_accuracy", tested.mean().item<double>()},
      {"test_accuracy_std", tested.std(/*unbiased=*/false).item<double>()},
      {"test_accuracies", column("test_accuracy")}};
}

}  // namespace offgrid::examples

int main(int argc, char** argv) {
  using namespace offgrid::examples;
  return run_program(declare_options, argc, argv, run);
}
