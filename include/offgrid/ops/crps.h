// The continuous ranked probability score of an ensemble.
#pragma once

#include <ATen/core/Tensor.h>

namespace offgrid::ops {

/// From `forecasts` [B, E, ..] with 1 to 1024 members, and `observations` [B, ..], to [B, ..]:
///
///     mean |x - y| - (E - 1 + alpha) / (E^2 (E - 1)) * the sum of (2 r - E - 1) x
///
/// where r is a member's rank from 1, with ties in their order. alpha = 1 is the fair score, and 0
/// the score of the ensemble's own distribution. It is 0 where y is NaN, and else NaN if a member
/// is. It is computed and returned in float32, or in float64 for such forecasts. Both arguments are
/// differentiable to any order, with 0 for the slope of |0|.
at::Tensor pointwise_crps(const at::Tensor& forecasts, const at::Tensor& observations,
                          double alpha = 1);

}  // namespace offgrid::ops
