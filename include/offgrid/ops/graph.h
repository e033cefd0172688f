// Message passing. An edge list is [2, E], int32 or int64: the source j of each edge j -> i, then
// its target i. There are M sources and N targets, and repeated edges each count. No op here
// allocates anything of size E x features, and given a plan, all repeat bit for bit and none waits
// for the device.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

#include "offgrid/ops/groups.h"

namespace offgrid::graph {
struct Adjacency;
}

namespace offgrid::ops {

struct SelfLoops;

/// Whether to plan the graph with self loops too, which GCNConv and GATConv use by default. That
/// adds 32 bytes an edge to the plan's 24.
enum class Loops : uint8_t { kPlan, kSkip };

/// An edge list, checked and sorted by target and by source. Weights and results refer to the edges
/// in their original order. A plan is immutable, cheap to copy, independent of the tensor it was
/// built from, and safe to share between threads. Nodes and edges number fewer than 2^31.
class GraphPlan {
 public:
  /// @{
  /// Both wait for the device, so an edge to a node that does not exist throws here, and any stream
  /// may use the plan.
  GraphPlan(const at::Tensor& edge_index, int64_t num_nodes, Loops loops = Loops::kPlan);
  GraphPlan(const at::Tensor& edge_index, int64_t num_sources, int64_t num_targets,
            Loops loops = Loops::kPlan);
  /// @}

  /// Builds on the current stream without waiting for it, so a CUDA graph can capture the call. A
  /// bad edge is reported as by any other op. There are no self loops.
  static GraphPlan enqueue(const at::Tensor& edge_index, int64_t num_sources, int64_t num_targets);

  [[nodiscard]] int64_t num_edges() const;    ///< E, with any spare ones
  [[nodiscard]] int64_t num_sources() const;  ///< M
  [[nodiscard]] int64_t num_targets() const;  ///< N
  [[nodiscard]] at::Device device() const;    ///< that of the edge list
  /// Whether the last edges may be spare ones, as in a neighbour list with a capacity.
  [[nodiscard]] bool is_padded() const;

  /// A new int64 [2, E] tensor.
  [[nodiscard]] at::Tensor edge_index() const;

  /// @{
  /// The edges grouped by either end, for the scatter ops and `gather_groups`.
  [[nodiscard]] IndexPlan by_source() const;
  [[nodiscard]] IndexPlan by_target() const;
  /// @}

  /// The plan in which each edge is a source of its own, and goes to the same target. With it,
  /// `gather_reduce` and `edge_dot` read features of edges, and not of nodes.
  [[nodiscard]] GraphPlan from_edges_to_targets() const;

  /// For the library's own use.
  explicit GraphPlan(graph::Adjacency adjacency);
  [[nodiscard]] const graph::Adjacency& adjacency() const { return *adjacency_; }

 private:
  friend class Edges;

  std::shared_ptr<const graph::Adjacency> adjacency_;
  std::shared_ptr<const SelfLoops> self_loops_;
};

/// A graph's edges but its loops, in order, and then the loop k -> k for each k < min(M, N).
struct SelfLoops {
  GraphPlan plan;  ///< of those edges
  /// int64, for each of these edges: its number in the first graph. A loop has that of its node's
  /// last loop there, or else that graph's E.
  at::Tensor origins;
};

/// What an `edges` parameter takes: pass an edge list or a GraphPlan as it is. A list is sorted on
/// every call. The functions take the caller's name for their messages.
class Edges {
 public:
  /// @{
  /// Both convert implicitly, and neither copies the edges.
  Edges(at::Tensor edge_index)  // NOLINT(google-explicit-constructor)
      : edge_index_(std::move(edge_index)) {}
  Edges(GraphPlan plan) : plan_(std::move(plan)) {}  // NOLINT(google-explicit-constructor)
  /// @}

  /// Throws if a plan has other sizes. Without `num_targets`, a list has as many as sources.
  [[nodiscard]] GraphPlan plan(std::string_view op, const c10::SymInt& num_sources,
                               const std::optional<c10::SymInt>& num_targets) const;

  /// For a list, this waits for the device.
  [[nodiscard]] SelfLoops with_self_loops(std::string_view op, int64_t num_sources,
                                          int64_t num_targets) const;

  [[nodiscard]] int64_t size() const;  ///< E

 private:
  at::Tensor edge_index_;
  std::optional<GraphPlan> plan_;
};

/// A plan with weights that stay as they are and get no gradient. It keeps a copy of them in both
/// of the plan's orders, which spares each pass a scattered read for every edge. It is immutable,
/// and cheap to copy. It is built on the current stream, without waiting for it.
class WeightedGraph {
 public:
  /// `weight` is floating point, [E] or [E, H].
  WeightedGraph(GraphPlan plan, const at::Tensor& weight);

  /// The edges, without their weights.
  [[nodiscard]] const GraphPlan& plan() const { return plan_; }

 private:
  friend at::Tensor gather_reduce(const at::Tensor& x, const WeightedGraph& graph);

  GraphPlan plan_;
  at::Tensor by_target_;
  at::Tensor by_source_;
};

/// y[i] = the "sum", "mean", "min" or "max" of weight[e] * x[j] over the edges e = j -> i, or 0 if
/// there are none. `x` is floating point, [M, ..] with `weight` [E] or none, or [M, H, ..] with
/// `weight` [E, H]. The result is [N, ..] in x's dtype; `weight` may have any floating dtype. The
/// mean divides by the number of edges. Both `x` and `weight` are twice differentiable.
at::Tensor gather_reduce(const at::Tensor& x, const Edges& edges,
                         const std::optional<at::Tensor>& weight = std::nullopt,
                         std::string_view reduce = "sum",
                         std::optional<int64_t> num_targets = std::nullopt);

/// The same for "sum".
at::Tensor gather_reduce(const at::Tensor& x, const WeightedGraph& graph);

/// @{
/// The first again, and the int64 number of the edge that won: the lowest of those that tie, the
/// first with a NaN, or E if there is none.
std::tuple<at::Tensor, at::Tensor> gather_min(
    const at::Tensor& x, const Edges& edges, const std::optional<at::Tensor>& weight = std::nullopt,
    std::optional<int64_t> num_targets = std::nullopt);
std::tuple<at::Tensor, at::Tensor> gather_max(
    const at::Tensor& x, const Edges& edges, const std::optional<at::Tensor>& weight = std::nullopt,
    std::optional<int64_t> num_targets = std::nullopt);
/// @}

/// Graph attention in one pass: y[i] = the sum of factor[e] * alpha[e] * x[j], where alpha is the
/// softmax over the edges into i of leaky_relu(source_score[j] + target_score[i] + edge_score[e]).
/// `x` is [M, H, C], the scores are [M, H], [N, H] and [E, H], and the result is [N, H, C].
/// `factor` is [E, H], such as a dropout mask, and gets no gradient. A second derivative is not
/// fused.
at::Tensor gather_attention(const at::Tensor& x, const Edges& edges, const at::Tensor& source_score,
                            const at::Tensor& target_score,
                            const std::optional<at::Tensor>& edge_score = std::nullopt,
                            const std::optional<at::Tensor>& factor = std::nullopt,
                            double negative_slope = 0.2);

/// [E]: weight[e] / sqrt(d[j] * d[i]), where d is the sum of the weights into a node, or 0 where
/// either is 0. A negative d is an error. `weight` is floating point.
at::Tensor normalize_edges(const at::Tensor& weight, const Edges& edges, int64_t num_nodes);

/// Graphs of any sizes as one, whose parts no edge joins.
struct GraphBatch {
  at::Tensor x;           ///< the nodes of each graph in turn
  at::Tensor edge_index;  ///< int64, with nodes counted over all graphs
  at::Tensor batch;       ///< int64 [nodes]: each node's graph
  at::Tensor indptr;      ///< int64 [graphs + 1]: where each graph's nodes start
};

/// Graph g has the nodes `features[g]`, [nodes, ..], and the edges `edge_indices[g]`, which count
/// its own nodes from 0. All are on one device, for which this waits.
GraphBatch batch_graphs(const std::vector<at::Tensor>& features,
                        const std::vector<at::Tensor>& edge_indices);

}  // namespace offgrid::ops
