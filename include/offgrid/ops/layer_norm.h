// LayerNorm for the many short rows of points, voxels and edges.
#pragma once

#include <optional>

#include <ATen/core/Tensor.h>

namespace offgrid::ops {

/// weight (x - mean(x)) / sqrt(variance(x) + eps) + bias + residual, over the last axis of `x`.
/// `weight` and `bias` have that axis's size. `residual` has the shape of `x`, or is absent or
/// undefined.
///
/// The operands may differ in dtype. The result has `dtype`, which by default is the one that
/// libtorch promotes theirs to, whether or not autocast is on. A row's statistics are taken in
/// float32 or better. Differentiable twice.
///
/// On CUDA below float64 it takes one pass with no casts. So do its gradients, for rows of up to
/// 512 features in multiples of 8. Results repeat bit for bit.
at::Tensor layer_norm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                      double eps = 1e-5, const std::optional<at::Tensor>& residual = std::nullopt,
                      std::optional<at::ScalarType> dtype = std::nullopt);

}  // namespace offgrid::ops
