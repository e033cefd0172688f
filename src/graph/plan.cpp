// Building graph plans and batches from edge lists.
#include <algorithm>
#include <limits>

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>

#include "offgrid/ops/graph.h"
#include "offgrid/ops/indptr.h"

#include "core/checks.h"
#include "core/faults.h"
#include "core/launch.h"
#include "graph/adjacency.h"
#include "segment/primitives.h"

namespace offgrid::ops {
namespace {

using at::Tensor;

constexpr std::string_view kPlan = "GraphPlan";

struct EdgeList {
  std::string_view op;
  Tensor ends;
  SymInt sources;
  SymInt targets;

  void check_sizes() const {
    constexpr int64_t kMost = std::numeric_limits<int32_t>::max();
    core::check_index(op, "edge_index", ends);
    core::check_shape(op, "edge_index", ends, {2, -1}, "[2, E]");
    const SymInt edges = ends.sym_size(1);
    for (const SymInt& nodes : {sources, targets}) {
      core::check_not_negative(op, "the number of nodes", nodes);
      TORCH_CHECK(!core::known_above(nodes, kMost) && !core::known_above(edges, kMost), op,
                  ": there are ", edges, " edges and ", nodes, " nodes, and the limit is ", kMost);
      TORCH_CHECK(!core::known_above(edges, 0) || !core::known_equal(nodes, 0), op,
                  ": there are edges, but no nodes");
    }
  }

  // Waits for the device. In a traced model, the sort finds a bad node.
  void check_nodes() const {
    if (core::is_traced(ends) || ends.numel() == 0) {
      return;
    }
    const Tensor extremes = at::cat({ends.amin(1), ends.amax(1)}).to(at::kCPU, at::kLong);
    const auto* found = extremes.const_data_ptr<int64_t>();
    for (const int end : {0, 1}) {
      if (const int64_t count = core::fixed(end == 0 ? sources : targets);
          found[end] < 0 || found[2 + end] >= count) {
        const Tensor is_bad = (ends[end] < 0) | (ends[end] >= count);
        const auto edge = is_bad.to(at::kByte).argmax().item<int64_t>();
        TORCH_CHECK(false, op, ": edge ", edge, end == 0 ? " comes from" : " goes to", " node ",
                    ends[end][edge].item<int64_t>(), ", which is out of range [0, ", count, ")");
      }
    }
  }

  // A plan that is built to last is worth the wait that shows an end to be sorted already.
  [[nodiscard]] graph::Adjacency sorted(bool may_wait) const {
    const Tensor narrow =
        ends.to(at::kInt, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
    const auto by = [&](int end, const SymInt& nodes) {
      segment::Grouping edges{.op = core::lasting_name(op),
                              .rows = ends.sym_size(1),
                              .groups = nodes,
                              .index = ends[end]};
      Tensor neighbours = narrow[1 - end];
      if (may_wait && segment::is_sorted(edges.index)) {
        edges.indptr = segment::indptr_of_sorted(op, edges.index, nodes, at::kLong);
      } else {
        edges = segment::with_indptr(edges);
        neighbours = segment::gather(
            neighbours, {.op = op, .rows = edges.rows, .groups = edges.rows, .index = edges.order});
      }
      edges.index = narrow[end];
      return graph::Incidence{edges, neighbours};
    };
    return {by(1, targets), by(0, sources)};
  }

  // The list that SelfLoops describes, and its origins.
  [[nodiscard]] std::pair<EdgeList, Tensor> looped() const {
    const Tensor wide = ends.to(at::kLong);
    const Tensor is_loop = wide[0] == wide[1];
    const Tensor kept = is_loop.logical_not().nonzero().squeeze(1);
    const Tensor loops = is_loop.nonzero().squeeze(1);
    const Tensor nodes = at::arange(sources.min(targets), wide.options());
    const Tensor last = at::full_like(nodes, ends.size(1))
                            .scatter_reduce_(0, wide[0].index_select(0, loops), loops, "amax",
                                             /*include_self=*/false);
    return {{op, at::cat({wide.index_select(1, kept), nodes.expand({2, -1})}, 1), sources, targets},
            at::cat({kept, last})};
  }
};

IndexPlan groups_of(const std::shared_ptr<const graph::Adjacency>& owner,
                    const graph::Incidence& side) {
  return owner->spare_length.has_value()
             ? IndexPlan(std::make_shared<const segment::Grouping>(side.by_offsets()))
             : IndexPlan({owner, &side.edges});
}

}  // namespace

// The builders leave inference mode, whose tensors a later backward pass could not save.

GraphPlan::GraphPlan(graph::Adjacency adjacency)
    : adjacency_(std::make_shared<const graph::Adjacency>(std::move(adjacency))) {}

GraphPlan::GraphPlan(const Tensor& edge_index, int64_t num_nodes, Loops loops)
    : GraphPlan(edge_index, num_nodes, num_nodes, loops) {}

GraphPlan::GraphPlan(const Tensor& edge_index, int64_t num_sources, int64_t num_targets,
                     Loops loops) {
  const c10::InferenceMode normal_tensors(false);
  const EdgeList list{kPlan, edge_index, num_sources, num_targets};
  list.check_sizes();
  list.check_nodes();
  adjacency_ = std::make_shared<const graph::Adjacency>(list.sorted(/*may_wait=*/true));
  if (loops == Loops::kPlan && !edge_index.is_meta()) {
    self_loops_ = std::make_shared<const SelfLoops>(
        Edges(edge_index).with_self_loops(kPlan, num_sources, num_targets));
  }
  core::finish_work(edge_index.device());
}

GraphPlan GraphPlan::enqueue(const Tensor& edge_index, int64_t num_sources, int64_t num_targets) {
  return Edges(edge_index).plan(kPlan, num_sources, num_targets);
}

int64_t GraphPlan::num_edges() const { return core::fixed(adjacency_->edges()); }

int64_t GraphPlan::num_sources() const { return core::fixed(adjacency_->sources()); }

int64_t GraphPlan::num_targets() const { return core::fixed(adjacency_->targets()); }

at::Device GraphPlan::device() const { return adjacency_->by_target.neighbours.device(); }

Tensor GraphPlan::edge_index() const {
  return at::stack({adjacency_->by_source.edges.index, adjacency_->by_target.edges.index})
      .to(at::kLong);
}

bool GraphPlan::is_padded() const { return adjacency_->spare_length.has_value(); }

IndexPlan GraphPlan::by_source() const { return groups_of(adjacency_, adjacency_->by_source); }

IndexPlan GraphPlan::by_target() const { return groups_of(adjacency_, adjacency_->by_target); }

GraphPlan GraphPlan::from_edges_to_targets() const {
  const c10::InferenceMode normal_tensors(false);
  const segment::Grouping& targets = adjacency_->by_target.edges;
  const Tensor numbers = at::arange(num_edges(), targets.index.options());
  const Tensor offsets = at::arange(num_edges() + 1, targets.indptr.options());
  return GraphPlan(
      graph::Adjacency{.by_target = {targets, targets.order.defined() ? targets.order : numbers},
                       .by_source = {{.op = targets.op,
                                      .rows = targets.rows,
                                      .groups = targets.rows,
                                      .index = numbers,
                                      .indptr = offsets.minimum(targets.indptr[-1])},
                                     targets.index},
                       .spare_length = adjacency_->spare_length});
}

GraphPlan Edges::plan(std::string_view op, const SymInt& num_sources,
                      const core::OptionalSize& num_targets) const {
  if (plan_.has_value()) {
    const graph::Adjacency& own = plan_->adjacency();
    const SymInt targets = num_targets.value_or(own.targets());
    TORCH_CHECK(core::agree(own.sources(), num_sources) && core::agree(own.targets(), targets), op,
                ": the plan has ", own.sources(), " sources and ", own.targets(),
                " targets, but the inputs have ", num_sources, " and ", targets);
    return *plan_;
  }
  const c10::InferenceMode normal_tensors(false);
  const EdgeList list{op, edge_index_, num_sources, num_targets.value_or(num_sources)};
  list.check_sizes();
  if (edge_index_.is_cpu()) {
    list.check_nodes();
  }
  return GraphPlan(list.sorted(/*may_wait=*/false));
}

SelfLoops Edges::with_self_loops(std::string_view op, int64_t num_sources,
                                 int64_t num_targets) const {
  if (plan_.has_value()) {
    const auto loops = plan(op, num_sources, num_targets).self_loops_;
    TORCH_CHECK(loops != nullptr, op,
                ": the plan has no self loops; construct it with Loops::kPlan, or turn off "
                "add_self_loops");
    core::keep_for_current_stream(loops->origins);
    return *loops;
  }
  const c10::InferenceMode normal_tensors(false);
  const EdgeList list{op, edge_index_, num_sources, num_targets};
  list.check_sizes();
  list.check_nodes();
  const auto [looped, origins] = list.looped();
  looped.check_sizes();
  return {GraphPlan(looped.sorted(/*may_wait=*/false)), origins};
}

int64_t Edges::size() const {
  return plan_.has_value() ? plan_->num_edges() : edge_index_.numel() / 2;
}

GraphBatch batch_graphs(const std::vector<Tensor>& features,
                        const std::vector<Tensor>& edge_indices) {
  TORCH_CHECK(!features.empty() && features.size() == edge_indices.size(),
              "batch_graphs: there must be an edge list for each of one or more graphs, but there "
              "are ",
              edge_indices.size(), " for ", features.size());
  std::vector<int64_t> node_starts{0};
  std::vector<int64_t> edge_starts{0};
  for (size_t i = 0; i < features.size(); ++i) {
    const std::string op = c10::str("batch_graphs: graph ", i);
    core::check_strided(op, "features", features[i]);
    TORCH_CHECK(
        features[i].dim() > 0 && features[i].sizes().slice(1) == features[0].sizes().slice(1), op,
        ": features have shape ", features[i].sizes(), ", but the first graph's have ",
        features[0].sizes());
    EdgeList{op, edge_indices[i], features[i].size(0), features[i].size(0)}.check_sizes();
    core::check_same_device(op, "edge_index", edge_indices[i], "features", features[0]);
    node_starts.push_back(node_starts.back() + features[i].size(0));
    edge_starts.push_back(edge_starts.back() + edge_indices[i].size(1));
  }
  const Tensor indptr = at::tensor(node_starts).to(features[0].device());
  const Tensor graph_of_edge = expand_indptr(at::tensor(edge_starts).to(indptr.device()), at::kLong,
                                             std::nullopt, edge_starts.back());
  const Tensor local = at::cat(edge_indices, 1);
  const Tensor joined = local + indptr.index_select(0, graph_of_edge);
  if (((local < 0) | (joined >= indptr.index_select(0, graph_of_edge + 1))).any().item<bool>()) {
    for (size_t i = 0; i < features.size(); ++i) {
      EdgeList{c10::str("batch_graphs: graph ", i), edge_indices[i], features[i].size(0),
               features[i].size(0)}
          .check_nodes();
    }
  }
  return {.x = at::cat(features),
          .edge_index = joined,
          .batch = expand_indptr(indptr, at::kLong, std::nullopt, node_starts.back()),
          .indptr = indptr};
}

}  // namespace offgrid::ops
