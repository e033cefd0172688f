// What the feature propagation layers share.
#pragma once

#include <limits>

#include <ATen/TensorOperators.h>

namespace offgrid::nn {

// A missing neighbour is infinitely far, and so weighs nothing, even if all three are missing.
inline at::Tensor inverse_distance_weights(const at::Tensor& distance) {
  const at::Tensor closeness = (distance + 1e-8).reciprocal_();
  return closeness.div_(
      closeness.sum(-1, /*keepdim=*/true).clamp_min_(std::numeric_limits<float>::min()));
}

}  // namespace offgrid::nn
