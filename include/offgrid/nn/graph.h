// Graph layers, under PyG's parameter names.
//
// `edges` is an edge list, [2, E] with the sources first, or an ops::GraphPlan. A list is sorted on
// every call, so plan a graph that is used more than once. Given a plan, no layer waits for the
// device. An undefined tensor stands for an argument that is left out.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <ostream>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <torch/arg.h>
#include <torch/expanding_array.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/container/any_module_holder.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/pimpl.h>

#include "offgrid/nn/subnetwork.h"
#include "offgrid/ops/graph.h"

namespace offgrid::nn {

namespace detail {

/// Converts the arguments of a `Sequential` call to (Tensor, Edges, Tensor..), `count` in all.
std::vector<torch::nn::AnyValue> graph_arguments(std::vector<torch::nn::AnyValue> arguments,
                                                 size_t count);

/// Lets `Sequential` and `AnyModule` call a graph layer with what its forward accepts.
template <class Derived, size_t kArguments>
class GraphModule : public torch::nn::Cloneable<Derived> {
 protected:
  template <class ModuleType, class... ArgumentTypes>
  friend struct torch::nn::AnyModuleHolder;

  bool _forward_has_default_args() override { return true; }
  unsigned int _forward_num_required_args() override { return 2; }
  std::vector<torch::nn::AnyValue> _forward_populate_default_args(
      std::vector<torch::nn::AnyValue>&& arguments) override {
    return graph_arguments(std::move(arguments), kArguments);
  }

 private:
  friend Derived;
  GraphModule() = default;
};

}  // namespace detail

/// For GCNConv.
struct GCNConvOptions {
  GCNConvOptions(int64_t in_channels, int64_t out_channels)
      : in_channels_(in_channels), out_channels_(out_channels) {}
  /// @{
  /// The features of a node, before and after.
  TORCH_ARG(int64_t, in_channels);
  TORCH_ARG(int64_t, out_channels);
  /// @}
  /// A new self loop weighs 2, and not 1.
  TORCH_ARG(bool, improved) = false;
  /// Keep the first call's normalised graph, and ignore the edges and weights of later calls, until
  /// `clear_cache` or a change of device or dtype. Another number of nodes or edges is an error.
  TORCH_ARG(bool, cached) = false;
  /// Give each node exactly one loop; one that exists keeps its weight. By default, as `normalize`.
  TORCH_ARG(std::optional<bool>, add_self_loops);
  /// Divide by sqrt(d[j] * d[i]). Otherwise the weights are used as they are.
  TORCH_ARG(bool, normalize) = true;
  /// Add a learned one after the sum.
  TORCH_ARG(bool, bias) = true;
};

/// y[i] = bias + the sum over edges j -> i of w / sqrt(d[j] * d[i]) * lin(x[j]), where d is the sum
/// of the weights into a node (Kipf and Welling, 2017). State: `lin.weight`, `bias`.
///
///     GCNConv conv(1433, 16);
///     at::Tensor y = conv(x, ops::GraphPlan(edge_index, x.size(0)));
class GCNConvImpl : public detail::GraphModule<GCNConvImpl, 3> {
 public:
  explicit GCNConvImpl(const GCNConvOptions& options_);
  /// With the default options.
  GCNConvImpl(int64_t in_channels, int64_t out_channels);

  /// `x` is [.., nodes, in_channels], and `edge_weight` [E].
  at::Tensor forward(const at::Tensor& x, const ops::Edges& edges,
                     const at::Tensor& edge_weight = {});
  void reset() override;
  void pretty_print(std::ostream& stream) const override;
  /// Makes a `cached` layer take the graph of its next call.
  void clear_cache() { cache_.reset(); }

  GCNConvOptions options;
  torch::nn::Linear lin{nullptr};  ///< from in_channels to out_channels, without a bias
  at::Tensor bias;                 ///< [out_channels], or undefined

 private:
  struct Cache {
    ops::WeightedGraph graph;
    at::ScalarType dtype;
    int64_t edges;  ///< as given, before any loops
  };

  /// The plan, and its weights.
  [[nodiscard]] std::pair<ops::GraphPlan, at::Tensor> normalized(
      const at::Tensor& x, const ops::Edges& edges, const at::Tensor& edge_weight) const;
  ops::WeightedGraph cached(const at::Tensor& x, const ops::Edges& edges,
                            const at::Tensor& edge_weight);

  std::optional<Cache> cache_;
};
TORCH_MODULE(GCNConv);

/// For SAGEConv.
struct SAGEConvOptions {
  SAGEConvOptions(torch::ExpandingArray<2> in_channels, int64_t out_channels)
      : in_channels_(in_channels), out_channels_(out_channels) {}
  /// One number, or {of the sources, of the targets}.
  TORCH_ARG(torch::ExpandingArray<2>, in_channels);
  /// The features of a target in the result.
  TORCH_ARG(int64_t, out_channels);
  /// "sum", "mean", "min" or "max".
  TORCH_ARG(std::string, aggr) = "mean";
  /// Scale each row of the result to length 1.
  TORCH_ARG(bool, normalize) = false;
  /// Add lin_r(x_dst). Without it, a node's own features count only through a loop.
  TORCH_ARG(bool, root_weight) = true;
  /// Aggregate relu(lin(x)) in place of x.
  TORCH_ARG(bool, project) = false;
  /// In `lin_l`.
  TORCH_ARG(bool, bias) = true;
};

/// y[i] = lin_l(the aggregate of x[j] over edges j -> i) + lin_r(x_dst[i]) (Hamilton et al., 2017).
/// State: `lin_l.*`, `lin_r.weight` and, with `project`, `lin.*`.
class SAGEConvImpl : public detail::GraphModule<SAGEConvImpl, 3> {
 public:
  explicit SAGEConvImpl(SAGEConvOptions options_);
  /// With the default options.
  SAGEConvImpl(int64_t in_channels, int64_t out_channels);

  /// `x` is [.., M, channels]. `x_dst` is [.., N, channels], if the targets are other nodes.
  at::Tensor forward(const at::Tensor& x, const ops::Edges& edges, const at::Tensor& x_dst = {});
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  SAGEConvOptions options;
  torch::nn::Linear lin{nullptr};    ///< keeps the sources' width; empty without `project`
  torch::nn::Linear lin_l{nullptr};  ///< from the sources' channels to out_channels
  /// From the targets', without a bias; empty without `root_weight`.
  torch::nn::Linear lin_r{nullptr};
};
TORCH_MODULE(SAGEConv);

/// For GATConv.
struct GATConvOptions {
  /// A number, or the name of a reduction.
  using FillValue = std::variant<double, std::string>;

  GATConvOptions(int64_t in_channels, int64_t out_channels)
      : in_channels_(in_channels), out_channels_(out_channels) {}
  /// Of the sources, and without `dst_channels` of the targets too.
  TORCH_ARG(int64_t, in_channels);
  /// Of each head.
  TORCH_ARG(int64_t, out_channels);
  /// Gives the targets a projection of their own, as a pair for `in_channels` does in PyG.
  TORCH_ARG(std::optional<int64_t>, dst_channels);
  /// Each has a softmax and out_channels of its own.
  TORCH_ARG(int64_t, heads) = 1;
  /// Join the heads; else average them.
  TORCH_ARG(bool, concat) = true;
  /// Of the leaky ReLU on the scores.
  TORCH_ARG(double, negative_slope) = 0.2;
  /// Of the attention weights, in training.
  TORCH_ARG(double, dropout) = 0.0;
  /// Drop the graph's loops, and give each node a new one.
  TORCH_ARG(bool, add_self_loops) = true;
  /// The width of `edge_attr`, which then enters the scores.
  TORCH_ARG(std::optional<int64_t>, edge_dim);
  /// A new loop's edge features: a number, or the name of a reduction over the edges into its node.
  TORCH_ARG(FillValue, fill_value) = "mean";
  /// Add a learned one to the result.
  TORCH_ARG(bool, bias) = true;
  /// Add res(x_dst) to the result.
  TORCH_ARG(bool, residual) = false;
};

/// A layer's result, with the weights that made it.
struct GATConvOutput {
  at::Tensor y;           ///< as `forward` returns it
  at::Tensor edge_index;  ///< int64 [2, edges]: those used, with any self loops last
  at::Tensor alpha;       ///< [edges, heads], after dropout
};

/// Each head sums lin(x[j]) over the edges j -> i, weighted by a softmax of their scores
/// (Velickovic et al., 2018). State: `lin.weight` (with `dst_channels`, `lin_src.weight` and
/// `lin_dst.weight`), `att_src`, `att_dst`, `bias`; with `edge_dim`, `lin_edge.weight` and
/// `att_edge`; with `residual`, `res.weight`.
class GATConvImpl : public detail::GraphModule<GATConvImpl, 4> {
 public:
  explicit GATConvImpl(GATConvOptions options_);
  /// With the other options at their defaults.
  GATConvImpl(int64_t in_channels, int64_t out_channels, int64_t heads = 1);

  /// `x` is [M, in_channels] and `edge_attr` [E, edge_dim]. `x_dst` is [N, channels], if the
  /// targets are other nodes. The result is [N, heads * out_channels], or without `concat` [N,
  /// out_channels].
  at::Tensor forward(const at::Tensor& x, const ops::Edges& edges, const at::Tensor& edge_attr = {},
                     const at::Tensor& x_dst = {});

  /// The same in separate steps, which is slower, with the attention weights.
  GATConvOutput forward_with_attention(const at::Tensor& x, const ops::Edges& edges,
                                       const at::Tensor& edge_attr = {},
                                       const at::Tensor& x_dst = {});
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  GATConvOptions options;
  /// @{
  /// Without `dst_channels`, these two are the one module `lin`.
  torch::nn::Linear lin_src{nullptr};
  torch::nn::Linear lin_dst{nullptr};
  /// @}
  torch::nn::Linear lin_edge{nullptr};  ///< empty without `edge_dim`
  torch::nn::Linear res{nullptr};       ///< empty without `residual`
  /// @{
  /// [1, heads, out_channels]. A score adds their dot products with the projected source, target
  /// and edge. The last is undefined without `edge_dim`.
  at::Tensor att_src;
  at::Tensor att_dst;
  at::Tensor att_edge;
  /// @}
  at::Tensor bias;  ///< as wide as the result, or undefined

 private:
  struct Terms;

  Terms terms_of(const at::Tensor& x, const ops::Edges& edges, const at::Tensor& edge_attr,
                 const at::Tensor& x_dst);
  at::Tensor join_heads(const at::Tensor& heads, const at::Tensor& x_dst);
};
TORCH_MODULE(GATConv);

/// For GINConv.
struct GINConvOptions {
  /// A node's own features weigh 1 + eps.
  TORCH_ARG(double, eps) = 0.0;
  /// Learn eps, starting from that value.
  TORCH_ARG(bool, train_eps) = false;
};

/// y[i] = nn((1 + eps) * x[i] + the sum of x[j] over edges j -> i) (Xu et al., 2019). State:
/// `nn.*`, and `eps` [1], which is a parameter with `train_eps` and a buffer without.
///
///     GINConv conv(Sequential(Linear(16, 64), ReLU(), Linear(64, 64)));
///     at::Tensor y = conv(x, edge_index);
class GINConvImpl : public detail::GraphModule<GINConvImpl, 2> {
 public:
  /// `nn_` takes rows of F channels, and sets the result's width.
  explicit GINConvImpl(Subnetwork nn_, GINConvOptions options_ = {});

  /// `x` is [.., nodes, F].
  at::Tensor forward(const at::Tensor& x, const ops::Edges& edges);
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  GINConvOptions options;
  Subnetwork nn;   ///< shared with the caller
  at::Tensor eps;  ///< [1]

 private:
  void register_state();
};
TORCH_MODULE(GINConv);

/// For GINEConv.
struct GINEConvOptions {
  /// @{
  /// As in GINConvOptions.
  TORCH_ARG(double, eps) = 0.0;
  TORCH_ARG(bool, train_eps) = false;
  /// @}
  /// Projects edge features of this width to that of the first Linear in `nn`. Without it, they
  /// must be as wide as the nodes'.
  TORCH_ARG(std::optional<int64_t>, edge_dim);
};

/// y[i] = nn((1 + eps) * x_dst[i] + the sum of relu(x[j] + lin(edge_attr[e])) over edges j -> i)
/// (Hu et al., 2020). State: that of GINConv, and with `edge_dim`, `lin.*`.
class GINEConvImpl : public detail::GraphModule<GINEConvImpl, 4> {
 public:
  /// `nn_` takes rows of F channels, and sets the result's width.
  explicit GINEConvImpl(Subnetwork nn_, GINEConvOptions options_ = {});

  /// `x` is [M, F] and `edge_attr` [E, edge_dim]. `x_dst` is [N, F], if the targets are other
  /// nodes.
  at::Tensor forward(const at::Tensor& x, const ops::Edges& edges, const at::Tensor& edge_attr,
                     const at::Tensor& x_dst = {});
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  GINEConvOptions options;
  Subnetwork nn;                   ///< shared with the caller
  torch::nn::Linear lin{nullptr};  ///< from edge_dim to F; empty without `edge_dim`
  at::Tensor eps;                  ///< [1]

 private:
  void register_state();
};
TORCH_MODULE(GINEConv);

}  // namespace offgrid::nn
