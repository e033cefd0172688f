#include "train_graph/padded_batches.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include <ATen/ATen.h>

#include "offgrid/ops/indptr.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

// The spare edges are spread over spare nodes, whose sums could otherwise overflow float16.
constexpr int64_t kMaxSpareDegree = 16;

int64_t sum_of_largest(std::vector<int64_t> values, int64_t count) {
  std::ranges::sort(values, std::greater());
  return std::reduce(values.begin(), values.begin() + std::min(count, std::ssize(values)));
}

struct Sizes {
  std::vector<int64_t> nodes;
  std::vector<int64_t> edges;
  int64_t edge_room;
  int64_t spare_nodes;
  int64_t node_room;

  Sizes(const GraphSet& set, int64_t batch_size) {
    for (const Graph& graph : set.graphs) {
      nodes.push_back(graph.features.size(0));
      edges.push_back(graph.edges.size(1));
    }
    edge_room = sum_of_largest(edges, batch_size);
    spare_nodes = edge_room / kMaxSpareDegree + 1;
    node_room = sum_of_largest(nodes, batch_size) + spare_nodes;
  }
};

}  // namespace

PaddedBatches::Lists::Lists(std::vector<int64_t> graph_lengths, int64_t batch_room,
                            at::Device device)
    : room(batch_room) {
  graph_lengths.push_back(room);
  lengths = at::tensor(graph_lengths, at::kLong).to(device);
  starts = lengths.cumsum(0) - lengths;
}

Tensor PaddedBatches::Lists::indptr(const Tensor& chosen) const {
  return at::constant_pad_nd(lengths.index_select(0, chosen).cumsum(0).clamp_max_(room), {1, 0});
}

Tensor PaddedBatches::Lists::sources(const Tensor& chosen, const Tensor& indptr) const {
  return ops::indptr_edge_ids(indptr, at::kLong, starts.index_select(0, chosen), room);
}

PaddedBatches::PaddedBatches(const GraphSet& set, int64_t batch_size, at::Device device) {
  const Sizes sizes(set, batch_size);
  nodes_ = Lists(sizes.nodes, sizes.node_room, device);
  edges_ = Lists(sizes.edges, sizes.edge_room, device);
  std::vector<Tensor> features;
  std::vector<Tensor> ends;
  std::vector<int64_t> all;
  for (const Graph& graph : set.graphs) {
    features.push_back(graph.features);
    ends.push_back(graph.edges);
    all.push_back(std::ssize(all));
  }
  features.push_back(at::zeros({sizes.node_room, features.front().size(1)}));
  ends.push_back(at::arange(sizes.edge_room).remainder(sizes.spare_nodes).expand({2, -1}));
  features_ = at::cat(features).to(device);
  ends_ = at::cat(ends, 1).to(device);
  labels_ = labels_of(set, all).to(device);
  padding_ = at::full({1}, std::ssize(set.graphs), ends_.options());
}

bool PaddedBatches::are_worthwhile(const GraphSet& set, int64_t batch_size, int64_t hidden) {
  constexpr int64_t kMaxBatchValues = int64_t{1} << 22;
  constexpr int64_t kMaxSetValues = int64_t{1} << 27;
  const Sizes sizes(set, batch_size);
  const int64_t channels = set.graphs.front().features.size(1);
  const int64_t set_values = channels * std::reduce(sizes.nodes.begin(), sizes.nodes.end()) +
                             2 * std::reduce(sizes.edges.begin(), sizes.edges.end());
  return sizes.node_room * std::max(hidden, channels) <= kMaxBatchValues &&
         set_values <= kMaxSetValues;
}

Batch PaddedBatches::join(const Tensor& members) const {
  const Tensor chosen = at::cat({members, padding_});
  const Tensor node_indptr = nodes_.indptr(chosen);
  const Tensor edge_indptr = edges_.indptr(chosen);
  const Tensor first_nodes = node_indptr.slice(0, 0, -1);
  return {
      .graphs = {.x = features_.index_select(0, nodes_.sources(chosen, node_indptr)),
                 .edge_index = ends_.index_select(1, edges_.sources(chosen, edge_indptr)) +
                               ops::expand_indptr(edge_indptr, at::kLong, first_nodes, edges_.room),
                 .indptr = first_nodes},
      .labels = labels_.index_select(0, members),
      .is_padded = true};
}

}  // namespace offgrid::examples
