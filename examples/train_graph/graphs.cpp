#include "train_graph/graphs.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>
#include <utility>

#include <ATen/ATen.h>

namespace offgrid::examples {
namespace {

using at::Tensor;

constexpr int64_t kColours = 4;

std::vector<int64_t> to_vector(const Tensor& values) {
  const Tensor dense = values.contiguous();
  return {dense.const_data_ptr<int64_t>(), dense.const_data_ptr<int64_t>() + dense.numel()};
}

// Pairs of nodes, one after the other, as [2, edges].
Tensor edge_tensor(const std::vector<int64_t>& ends) {
  return at::tensor(ends, at::kLong).view({std::ssize(ends) / 2, 2}).t();
}

Graph generate_graph(int64_t label, std::mt19937_64& random) {
  const int64_t nodes = std::uniform_int_distribution<int64_t>(16, 48)(random);
  std::uniform_int_distribution<int64_t> any_colour(0, kColours - 1);
  std::vector<int64_t> colours(nodes);
  std::ranges::generate(colours, [&] { return any_colour(random); });

  // Each class pairs the colours off in another way, so all have the same expected degree.
  std::bernoulli_distribution links_partner(6.0 / static_cast<double>(nodes));
  std::bernoulli_distribution links_other(2.5 / static_cast<double>(nodes));
  std::vector<int64_t> ends;
  for (int64_t a = 0; a < nodes; ++a) {
    for (int64_t b = 0; b < a; ++b) {
      const bool are_partners = (colours[a] ^ colours[b]) == label + 1;
      if (are_partners ? links_partner(random) : links_other(random)) {
        ends.insert(ends.end(), {a, b, b, a});
      }
    }
  }
  return {.features = at::one_hot(at::tensor(colours, at::kLong), kColours).to(at::kFloat),
          .edges = edge_tensor(ends),
          .label = label};
}

// The distinct values in ascending order, and each entry's position among them.
std::pair<std::vector<int64_t>, Tensor> enumerate(const Tensor& labels) {
  const auto [values, positions] = at::_unique(labels, /*sorted=*/true, /*return_inverse=*/true);
  return {to_vector(values), positions};
}

Tensor node_features(const io::TuDataset& data, GraphSet& set) {
  constexpr int64_t kMaxLabels = 10'000;
  std::vector<Tensor> parts;
  for (int64_t column = 0; data.node_labels.defined() && column < data.node_labels.size(1);
       ++column) {
    auto [labels, positions] = enumerate(data.node_labels.select(1, column));
    TORCH_CHECK(std::ssize(labels) <= kMaxLabels, data.name, " has ", labels.size(),
                " distinct node labels, and the limit is ", kMaxLabels,
                "; measured values belong in its node_attributes file");
    parts.push_back(at::one_hot(positions, std::ssize(labels)).to(at::kFloat));
    set.node_labels.push_back(std::move(labels));
  }
  if (data.node_attributes.defined()) {
    parts.push_back(data.node_attributes);
    set.attributes = data.node_attributes.size(1);
  }
  return parts.empty() ? at::ones({data.graph_of_node.numel(), 1}) : at::cat(parts, 1);
}

}  // namespace

GraphSet generate_graphs(std::mt19937_64& random) {
  constexpr int64_t kGraphs = 1200;
  GraphSet set{.name = "generated", .class_labels = {0, 1, 2}, .node_labels = {{0, 1, 2, 3}}};
  for (int64_t i = 0; i < kGraphs; ++i) {
    set.graphs.push_back(generate_graph(i % std::ssize(set.class_labels), random));
  }
  return set;
}

GraphSet graphs_of(const io::TuDataset& data) {
  GraphSet set{.name = data.name};
  const Tensor features = node_features(data, set);
  Tensor classes;
  if (data.graph_labels.defined()) {
    std::tie(set.class_labels, classes) = enumerate(data.graph_labels);
  } else {
    set.targets = data.graph_attributes.size(1);
    classes = at::zeros({data.graph_attributes.size(0)}, at::kLong);
  }

  // A graph's nodes need not be listed together.
  const std::vector<int64_t> graph_of = to_vector(data.graph_of_node);
  std::vector<std::vector<int64_t>> nodes(classes.numel());
  std::vector<int64_t> rank(graph_of.size());
  for (int64_t node = 0; node < std::ssize(graph_of); ++node) {
    rank[node] = std::ssize(nodes[graph_of[node]]);
    nodes[graph_of[node]].push_back(node);
  }
  std::vector<std::vector<int64_t>> ends(nodes.size());
  for (const int64_t node : to_vector(data.edge_index.t())) {
    ends[graph_of[node]].push_back(rank[node]);
  }

  const std::vector<int64_t> labels = to_vector(classes);
  for (int64_t graph = 0; graph < std::ssize(nodes); ++graph) {
    set.graphs.push_back({.features = features.index_select(0, at::tensor(nodes[graph], at::kLong)),
                          .edges = edge_tensor(ends[graph]),
                          .label = labels[graph],
                          .targets = set.targets > 0 ? data.graph_attributes[graph] : Tensor()});
  }
  return set;
}

std::vector<int64_t> use_node_labels(GraphSet& set, std::vector<std::vector<int64_t>> node_labels) {
  if (node_labels == set.node_labels) {
    return {};
  }
  // For each new channel, the old one; the one past the last is all zeros.
  const int64_t channels = set.graphs.front().features.size(1);
  std::vector<int64_t> sources;
  std::vector<int64_t> unknown;
  int64_t next = 0;
  for (size_t column = 0; column < node_labels.size(); ++column) {
    std::map<int64_t, int64_t> unused;
    for (const int64_t label : set.node_labels[column]) {
      unused[label] = next++;
    }
    for (const int64_t label : node_labels[column]) {
      const auto entry = unused.extract(label);
      sources.push_back(entry.empty() ? channels : entry.mapped());
    }
    for (const auto& [label, channel] : unused) {
      unknown.push_back(label);
    }
  }
  while (next < channels) {
    sources.push_back(next++);
  }
  const Tensor index = at::tensor(sources, at::kLong);
  for (Graph& graph : set.graphs) {
    graph.features = at::constant_pad_nd(graph.features, {0, 1}).index_select(1, index);
  }
  set.node_labels = std::move(node_labels);
  return unknown;
}

void add_self_loops(GraphSet& set) {
  for (Graph& graph : set.graphs) {
    const int64_t nodes = graph.features.size(0);
    graph.edges = ops::Edges(graph.edges).with_self_loops(set.name, nodes, nodes).plan.edge_index();
  }
}

std::vector<std::vector<int64_t>> stratified_folds(const GraphSet& set, int64_t count,
                                                   std::mt19937_64& random) {
  std::vector<int64_t> order(set.graphs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  std::ranges::stable_sort(order, {}, [&](int64_t graph) { return set.graphs[graph].label; });
  std::vector<std::vector<int64_t>> folds(count);
  for (size_t i = 0; i < order.size(); ++i) {
    folds[i % count].push_back(order[i]);
  }
  return folds;
}

Tensor labels_of(const GraphSet& set, std::span<const int64_t> members) {
  std::vector<int64_t> labels;
  std::vector<Tensor> targets;
  for (const int64_t member : members) {
    labels.push_back(set.graphs[member].label);
    targets.push_back(set.graphs[member].targets);
  }
  return set.targets > 0 ? at::stack(targets) : at::tensor(labels, at::kLong);
}

Batch join(const GraphSet& set, std::span<const int64_t> members, at::Device device) {
  std::vector<Tensor> features;
  std::vector<Tensor> edges;
  for (const int64_t member : members) {
    const Graph& graph = set.graphs[member];
    features.push_back(graph.features);
    edges.push_back(graph.edges);
  }
  ops::GraphBatch graphs = ops::batch_graphs(features, edges);
  for (Tensor* part : {&graphs.x, &graphs.edge_index, &graphs.batch, &graphs.indptr}) {
    *part = part->to(device, /*non_blocking=*/true);
  }
  return {.graphs = graphs, .labels = labels_of(set, members).to(device, /*non_blocking=*/true)};
}

}  // namespace offgrid::examples
