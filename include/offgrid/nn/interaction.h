// The interaction network (Battaglia et al., 2016) of MeshGraphNets and GraphCast, under
// PhysicsNeMo's parameter names. `edges` is as in graph.h. Edges are [E, channels], in the order of
// the list, and nodes are [M, channels] for sources and [N, channels] for targets.
#pragma once

#include <cstdint>
#include <string>

#include <torch/arg.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/pimpl.h>

#include "offgrid/ops/graph.h"

namespace offgrid::nn {

/// What the MLPs of a block share.
struct MeshBlockOptions {
  /// The width of each hidden layer.
  TORCH_ARG(int64_t, hidden_dim) = 512;
  /// Pairs of Linear and activation, before the last Linear. One or more.
  TORCH_ARG(int64_t, hidden_layers) = 1;
  /// "relu" or "silu".
  TORCH_ARG(std::string, activation) = "silu";
  /// Of the edges into a node: "sum" or "mean".
  TORCH_ARG(std::string, aggregation) = "sum";
  /// Stores an edge MLP's first Linear as `lin_efeat`, `lin_src`, `lin_dst` and `bias`, and numbers
  /// the rest of `model` one lower. It changes only names: the nodes are always multiplied first.
  TORCH_ARG(bool, do_concat_trick) = false;
};

/// The Sequential `model`, which ends in a LayerNorm unless `has_norm` is false.
class MeshGraphMLPImpl : public torch::nn::Cloneable<MeshGraphMLPImpl> {
 public:
  /// The two sizes are the channels of a row, in and out.
  MeshGraphMLPImpl(int64_t input_dim_, int64_t output_dim_, MeshBlockOptions options_ = {},
                   bool has_norm_ = true);

  /// [rows, input_dim] gives [rows, output_dim].
  at::Tensor forward(const at::Tensor& x);
  void reset() override;

  /// @{
  /// The constructor's arguments, and the layers that they describe.
  int64_t input_dim;
  int64_t output_dim;
  MeshBlockOptions options;
  bool has_norm;
  torch::nn::Sequential model{nullptr};
  /// @}
};
TORCH_MODULE(MeshGraphMLP);

/// The channels of the three inputs of an edge MLP.
struct MeshEdgeDims {
  int64_t edges;    ///< of `edge_attr`
  int64_t sources;  ///< of `x_src`
  int64_t targets;  ///< of `x_dst`
};

/// The same on [edge_attr[e], x_src[j], x_dst[i]], which it never forms.
class MeshEdgeMLPImpl : public torch::nn::Cloneable<MeshEdgeMLPImpl> {
 public:
  /// The result is [E, output_dim_].
  MeshEdgeMLPImpl(MeshEdgeDims input_dims_, int64_t output_dim_, MeshBlockOptions options_ = {});

  /// With `adds_input`, `edge_attr` is added to the result.
  at::Tensor forward(const at::Tensor& edge_attr, const at::Tensor& x_src, const at::Tensor& x_dst,
                     const ops::Edges& edges, bool adds_input = false);
  void reset() override;

  /// @{
  /// The constructor's arguments, and the layers that they describe.
  MeshEdgeDims input_dims;
  int64_t output_dim;
  MeshBlockOptions options;
  torch::nn::Sequential model{nullptr};
  /// @}
  /// @{
  /// With `do_concat_trick`, the first Linear: its [hidden_dim, channels] block for each input, and
  /// its bias. Otherwise they are undefined.
  at::Tensor lin_efeat;
  at::Tensor lin_src;
  at::Tensor lin_dst;
  at::Tensor bias;
  /// @}
};
TORCH_MODULE(MeshEdgeMLP);

/// The new edges: edge_attr + edge_mlp([edge_attr, x[j], x[i]]).
class MeshEdgeBlockImpl : public torch::nn::Cloneable<MeshEdgeBlockImpl> {
 public:
  /// The two sizes are the channels of a node and of an edge.
  MeshEdgeBlockImpl(int64_t node_dim_, int64_t edge_dim_, MeshBlockOptions options_ = {});

  /// [E, edge_dim] and [N, node_dim] give [E, edge_dim].
  at::Tensor forward(const at::Tensor& edge_attr, const at::Tensor& x, const ops::Edges& edges);
  void reset() override;

  /// @{
  /// The channels of a node and of an edge.
  int64_t node_dim;
  int64_t edge_dim;
  /// @}
  MeshBlockOptions options;
  MeshEdgeMLP edge_mlp{nullptr};  ///< from edge_dim + 2 node_dim channels to edge_dim
};
TORCH_MODULE(MeshEdgeBlock);

/// The new nodes: x + node_mlp([the aggregate of edge_attr, x]).
class MeshNodeBlockImpl : public torch::nn::Cloneable<MeshNodeBlockImpl> {
 public:
  /// The two sizes are the channels of a node and of an edge.
  MeshNodeBlockImpl(int64_t node_dim_, int64_t edge_dim_, MeshBlockOptions options_ = {});

  /// [E, edge_dim] and [N, node_dim] give [N, node_dim].
  at::Tensor forward(const at::Tensor& edge_attr, const at::Tensor& x, const ops::Edges& edges);
  void reset() override;

  /// @{
  /// The channels of a node and of an edge.
  int64_t node_dim;
  int64_t edge_dim;
  /// @}
  MeshBlockOptions options;
  MeshGraphMLP node_mlp{nullptr};  ///< from edge_dim + node_dim channels to node_dim
};
TORCH_MODULE(MeshNodeBlock);

/// The new features of both sets of nodes.
struct MeshEncoding {
  at::Tensor sources;  ///< shaped like `x_src`
  at::Tensor targets;  ///< shaped like `x_dst`
};

/// From a grid to a mesh. With m = edge_mlp([edge_attr, x_src[j], x_dst[i]]), which is
/// `message_dim` wide, it gives x_src + src_node_mlp(x_src) and
/// x_dst + dst_node_mlp([the aggregate of m, x_dst]).
class MeshGraphEncoderImpl : public torch::nn::Cloneable<MeshGraphEncoderImpl> {
 public:
  /// `dims_` has the channels of the inputs. The nodes keep theirs.
  MeshGraphEncoderImpl(MeshEdgeDims dims_, int64_t message_dim_, MeshBlockOptions options_ = {});

  /// The sources are the grid's nodes, and the targets the mesh's.
  MeshEncoding forward(const at::Tensor& edge_attr, const at::Tensor& x_src,
                       const at::Tensor& x_dst, const ops::Edges& edges);
  void reset() override;

  MeshEdgeDims dims;    ///< the channels of the inputs
  int64_t message_dim;  ///< the channels of m
  MeshBlockOptions options;
  /// @{
  /// The three MLPs of the formula. Each ends in a LayerNorm.
  MeshEdgeMLP edge_mlp{nullptr};
  MeshGraphMLP src_node_mlp{nullptr};
  MeshGraphMLP dst_node_mlp{nullptr};
  /// @}
};
TORCH_MODULE(MeshGraphEncoder);

/// From a mesh to a grid: x_dst + node_mlp([the aggregate of m, x_dst]).
class MeshGraphDecoderImpl : public torch::nn::Cloneable<MeshGraphDecoderImpl> {
 public:
  /// `dims_` has the channels of the inputs, and `message_dim_` those of m.
  MeshGraphDecoderImpl(MeshEdgeDims dims_, int64_t message_dim_, MeshBlockOptions options_ = {});

  /// The sources are the mesh's nodes, and the targets the grid's. The result is shaped like
  /// `x_dst`.
  at::Tensor forward(const at::Tensor& edge_attr, const at::Tensor& x_src, const at::Tensor& x_dst,
                     const ops::Edges& edges);
  void reset() override;

  MeshEdgeDims dims;    ///< the channels of the inputs
  int64_t message_dim;  ///< the channels of m, which is as in MeshGraphEncoder
  MeshBlockOptions options;
  /// @{
  /// The two MLPs of the formula. Each ends in a LayerNorm.
  MeshEdgeMLP edge_mlp{nullptr};
  MeshGraphMLP node_mlp{nullptr};
  /// @}
};
TORCH_MODULE(MeshGraphDecoder);

}  // namespace offgrid::nn
