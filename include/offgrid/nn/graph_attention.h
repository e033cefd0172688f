// Graph attention whose scores depend on both ends of an edge jointly, under PyG's parameter names.
// The conventions are those of graph.h. Both layers have second derivatives.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>

#include "offgrid/nn/graph.h"

namespace offgrid::nn {

/// For GATv2Conv.
struct GATv2ConvOptions {
  /// A number, or the name of a reduction.
  using FillValue = GATConvOptions::FillValue;

  GATv2ConvOptions(torch::ExpandingArray<2> in_channels, int64_t out_channels)
      : in_channels_(in_channels), out_channels_(out_channels) {}
  /// One number, or {of the sources, of the targets}.
  TORCH_ARG(torch::ExpandingArray<2>, in_channels);
  /// @{
  /// As in GATConvOptions.
  TORCH_ARG(int64_t, out_channels);
  TORCH_ARG(int64_t, heads) = 1;
  TORCH_ARG(bool, concat) = true;
  TORCH_ARG(double, negative_slope) = 0.2;
  TORCH_ARG(double, dropout) = 0.0;
  TORCH_ARG(bool, add_self_loops) = true;
  TORCH_ARG(std::optional<int64_t>, edge_dim);
  TORCH_ARG(FillValue, fill_value) = "mean";
  TORCH_ARG(bool, bias) = true;
  TORCH_ARG(bool, residual) = false;
  /// @}
  /// `lin_r` is `lin_l`, stored under both names.
  TORCH_ARG(bool, share_weights) = false;
};

/// Each head sums lin_l(x[j]) over the edges j -> i, weighted by the softmax of
/// att . leaky_relu(lin_l(x[j]) + lin_r(x_dst[i]) + lin_edge(edge_attr[e])) (Brody et al., 2022).
/// State: `lin_l.*`, `lin_r.*`, `att`, `bias`; `lin_edge.weight`; `res.weight`.
class GATv2ConvImpl : public detail::GraphModule<GATv2ConvImpl, 4> {
 public:
  explicit GATv2ConvImpl(GATv2ConvOptions options_);
  /// With the other options at their defaults.
  GATv2ConvImpl(int64_t in_channels, int64_t out_channels, int64_t heads = 1);

  /// The shapes are those of GATConv.
  at::Tensor forward(const at::Tensor& x, const ops::Edges& edges, const at::Tensor& edge_attr = {},
                     const at::Tensor& x_dst = {});
  /// The same, with the attention weights.
  GATConvOutput forward_with_attention(const at::Tensor& x, const ops::Edges& edges,
                                       const at::Tensor& edge_attr = {},
                                       const at::Tensor& x_dst = {});
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  GATv2ConvOptions options;
  /// @{
  /// From the sources' and the targets' channels to heads * out_channels.
  torch::nn::Linear lin_l{nullptr};
  torch::nn::Linear lin_r{nullptr};
  /// @}
  torch::nn::Linear lin_edge{nullptr};  ///< empty without `edge_dim`
  torch::nn::Linear res{nullptr};       ///< empty without `residual`
  at::Tensor att;                       ///< [1, heads, out_channels]
  at::Tensor bias;                      ///< as wide as the result, or undefined
};
TORCH_MODULE(GATv2Conv);

/// For TransformerConv.
struct TransformerConvOptions {
  TransformerConvOptions(torch::ExpandingArray<2> in_channels, int64_t out_channels)
      : in_channels_(in_channels), out_channels_(out_channels) {}
  /// One number, or {of the sources, of the targets}.
  TORCH_ARG(torch::ExpandingArray<2>, in_channels);
  /// Of each head.
  TORCH_ARG(int64_t, out_channels);
  /// @{
  /// As in GATConvOptions.
  TORCH_ARG(int64_t, heads) = 1;
  TORCH_ARG(bool, concat) = true;
  /// @}
  /// With `root_weight`, a learned gate mixes the sum with lin_skip(x_dst), in place of adding
  /// them.
  TORCH_ARG(bool, beta) = false;
  /// Of the attention weights, in training.
  TORCH_ARG(double, dropout) = 0.0;
  /// The width of `edge_attr`, if the edges have features.
  TORCH_ARG(std::optional<int64_t>, edge_dim);
  /// In the projections of the nodes.
  TORCH_ARG(bool, bias) = true;
  /// Add lin_skip(x_dst) to the sum.
  TORCH_ARG(bool, root_weight) = true;
};

/// Scaled dot-product attention along the edges, with lin_edge(edge_attr) added to keys and values
/// (Shi et al., 2021). It adds no self loops. State: `lin_key.*`, `lin_query.*`, `lin_value.*`,
/// `lin_skip.*`; `lin_edge.weight`; `lin_beta.weight`.
class TransformerConvImpl : public detail::GraphModule<TransformerConvImpl, 4> {
 public:
  explicit TransformerConvImpl(const TransformerConvOptions& options_);
  /// With the other options at their defaults.
  TransformerConvImpl(int64_t in_channels, int64_t out_channels, int64_t heads = 1);

  /// The shapes are those of GATConv.
  at::Tensor forward(const at::Tensor& x, const ops::Edges& edges, const at::Tensor& edge_attr = {},
                     const at::Tensor& x_dst = {});
  /// The same, with the attention weights.
  GATConvOutput forward_with_attention(const at::Tensor& x, const ops::Edges& edges,
                                       const at::Tensor& edge_attr = {},
                                       const at::Tensor& x_dst = {});
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  TransformerConvOptions options;
  /// @{
  /// To heads * out_channels: keys and values from the sources, and queries from the targets.
  torch::nn::Linear lin_key{nullptr};
  torch::nn::Linear lin_query{nullptr};
  torch::nn::Linear lin_value{nullptr};
  /// @}
  torch::nn::Linear lin_edge{nullptr};  ///< empty without `edge_dim`
  torch::nn::Linear lin_skip{nullptr};  ///< from the targets to the result's width
  torch::nn::Linear lin_beta{nullptr};  ///< the gate; empty without `beta` and `root_weight`
};
TORCH_MODULE(TransformerConv);

}  // namespace offgrid::nn
