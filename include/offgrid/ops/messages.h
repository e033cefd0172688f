// Messages that depend on both ends of an edge, or on its own features. An edge goes from source j,
// of M, to target i, of N. Sums are in float32 or wider, and repeat bit for bit. Given a plan, no
// op waits for the device. The spare edges of a neighbour list send nothing, and score 0.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "offgrid/ops/graph.h"

namespace offgrid::ops {

/// The dot product of x_src[j, h] and x_dst[i, h] for each edge and head (SDDMM). They are
/// [M, H, C] and [N, H, C], of one dtype. The result is [E, H], in float32 if that has 16 bits.
/// Differentiable to any order.
at::Tensor edge_dot(const at::Tensor& x_src, const at::Tensor& x_dst, const Edges& edges);

/// edge_attr[e] + x_src[j] + x_dst[i], for [E, F], [M, F] and [N, F] of one dtype. A linear layer
/// on the three joined is this sum of three products, two of which have only a row for each node.
/// Differentiable to any order.
at::Tensor add_edge_ends(const at::Tensor& edge_attr, const at::Tensor& x_src,
                         const at::Tensor& x_dst, const Edges& edges);

/// GATv2's scores: att[h] . leaky_relu(x_src[j, h] + x_dst[i, h] + (weight edge_attr[e])[h]).
/// `att` is [H, C]. `edge_attr` [E, D] and `weight` [H C, D] come together. The rest is as in
/// edge_dot. It keeps one bit for each edge, head and channel; a second derivative is not fused.
at::Tensor additive_scores(const at::Tensor& x_src, const at::Tensor& x_dst, const at::Tensor& att,
                           const Edges& edges,
                           const std::optional<at::Tensor>& edge_attr = std::nullopt,
                           const std::optional<at::Tensor>& weight = std::nullopt,
                           double negative_slope = 0.2);

/// y[i, h] = the sum of alpha values[j, h], where alpha is the softmax of edge_dot(keys, queries)
/// over the edges into i. `keys` and `values` are [M, H, C], and `queries` and y [N, H, C]. On
/// CUDA, with up to 256 channels and below float64, nothing is stored for an edge until a second
/// derivative is taken.
at::Tensor gather_dot_attention(const at::Tensor& keys, const at::Tensor& queries,
                                const at::Tensor& values, const Edges& edges);

/// The same with the scores of additive_scores, and `x_src` as the values.
at::Tensor gather_additive_attention(const at::Tensor& x_src, const at::Tensor& x_dst,
                                     const at::Tensor& att, const Edges& edges,
                                     double negative_slope = 0.2);

/// GINE's sum: y[i] = the sum of relu(x[j] + weight edge_attr[e]). `x` is [M, F], `edge_attr`
/// [E, D] and `weight` [F, D]. Without a weight, `edge_attr` is [E, F] and is added as it is. It
/// keeps one bit for each edge and channel; a second derivative is not fused.
at::Tensor gather_relu_sum(const at::Tensor& x, const at::Tensor& edge_attr, const Edges& edges,
                           const std::optional<at::Tensor>& weight = std::nullopt,
                           std::optional<int64_t> num_targets = std::nullopt);

/// The continuous-filter convolution: y[i] = the sum of (weight basis[e]) * x[j]. `x` is [M, F],
/// `basis` [E, K] and `weight` [F, K]. The filters are never stored, to any order of derivative. It
/// computes in float32 or float64, and returns x's dtype.
at::Tensor filter_conv(const at::Tensor& x, const at::Tensor& basis, const at::Tensor& weight,
                       const Edges& edges, std::optional<int64_t> num_targets = std::nullopt);

/// The same for PaiNN's message. `x` is [M, 5, F]: the scalars a and b, and then the vector c.
/// `weight` [3 F, K] gives the filters A, B and C, and `direction` is [E, 3]. The result is
/// [N, 4, F]: the sum of A a[j], and then the vector sum of B b[j] direction[e] + C c[j].
at::Tensor equivariant_filter_conv(const at::Tensor& x, const at::Tensor& basis,
                                   const at::Tensor& weight, const at::Tensor& direction,
                                   const Edges& edges,
                                   std::optional<int64_t> num_targets = std::nullopt);

/// A basis [E, K + 1] for those two, from `lengths` [E] and `centres` and `widths` [K]. With
/// f = (1 + cos(pi length / cutoff)) / 2 below the cutoff and 0 from there on, column k is
/// f exp(-((length - centre) / width)^2 / 2), and the last is f, for a bias. It is float32 unless
/// `lengths` is float64. Differentiable to any order.
at::Tensor radial_basis(const at::Tensor& lengths, const at::Tensor& centres,
                        const at::Tensor& widths, double cutoff);

/// The rows that an interpolation in a table reads on either side of its two nearest.
constexpr int64_t kTableMargin = 2;

/// The convolution with filters that are interpolated in `table` [R, F], by the polynomial through
/// six rows. `positions` [E] count rows from row kTableMargin, and the filter is 0 unless
/// 0 <= position < R - 1 - 2 kTableMargin. Differentiable to any order. On CUDA below float64, the
/// filters are never stored. The rest is as in filter_conv.
at::Tensor tabulated_filter_conv(const at::Tensor& x, const at::Tensor& positions,
                                 const at::Tensor& table, const Edges& edges,
                                 std::optional<int64_t> num_targets = std::nullopt);

/// Linear layers with an activation between them, and then LayerNorm.
struct NormedMlp {
  std::vector<at::Tensor> weights;  ///< [out, in] each
  std::vector<at::Tensor> biases;   ///< [out] each
  std::string activation = "silu";  ///< or "relu"
  /// @{
  /// The LayerNorm's scale and shift, each as long as the last layer's result.
  at::Tensor norm_weight;
  at::Tensor norm_bias;
  /// @}
  double eps = 1e-5;        ///< added to the LayerNorm's variance
  bool adds_input = false;  ///< to the result
};

/// The MLP on each row of `x`. `addend` has a row for each, and joins the first layer's result.
/// It follows autocast as libtorch's layers do. On CUDA in 16 bits, with all widths 64 or all 128,
/// one kernel does all of it and only the inputs are kept; a second derivative is not fused.
at::Tensor normed_mlp(const at::Tensor& x, const NormedMlp& mlp,
                      const std::optional<at::Tensor>& addend = std::nullopt);

/// The same on `edge_attr`, where x_src[j] + x_dst[i] joins the first layer's result. The rows of
/// spare edges are 0.
at::Tensor edge_mlp(const at::Tensor& edge_attr, const at::Tensor& x_src, const at::Tensor& x_dst,
                    const Edges& edges, const NormedMlp& mlp);

}  // namespace offgrid::ops
