// A DISCO layer's arithmetic, without checks or autograd: y[o] = the sum over c and k of
// weight[o, c, k] psi_k x[c]. The sparse stage and the channel GEMM commute, so either may come
// first. The K-fold planes between them exist for one slab at a time.
#pragma once

#include "sphere/filters.h"

namespace offgrid::sphere {

// Fields are readable, not empty, and [samples, groups, channels, rows, columns]. Weights are
// [groups, target channels, source channels, K].
struct Layer {
  Direction direction;
  at::Tensor weights;

  // The layer that gives this one's input gradient.
  [[nodiscard]] Layer adjoint() const {
    return {.direction = direction.adjoint(), .weights = weights.transpose(1, 2)};
  }
};

// Fills `y`. `bias` is [groups, channels] in the dtype of the sums, or undefined.
void run_layer(const Work& work, const Layer& layer, const at::Tensor& x, const at::Tensor& y,
               const at::Tensor& bias);

// Fills `grad_x` if it is defined. If `x` is, returns the weights' gradient.
at::Tensor run_gradients(const Work& work, const Layer& layer, const at::Tensor& x,
                         const at::Tensor& grad_y, const at::Tensor& grad_x);

}  // namespace offgrid::sphere
