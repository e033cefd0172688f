// Holes are points that are not finite, which scanners write for rays that hit nothing. Their
// features may hold anything, so a product over all points must leave them out.
#pragma once

#include <string_view>

#include <ATen/core/Tensor.h>

#include "points/kernels.h"

namespace offgrid::points {

// `xyz` is undefined, or from widened().
Holes holes_of(const at::Tensor& xyz);

// rows [N, in] times weight [out, in] transposed, with the rows of holes read as 0. `xyz` has N
// points in either layout. It follows autocast, and is differentiable to any order. Unless
// `are_holes_read`, the caller ignores the holes' rows of the result, which may then hold anything.
at::Tensor linear_without_holes(std::string_view op, const at::Tensor& rows,
                                const at::Tensor& weight, const at::Tensor& xyz,
                                bool are_holes_read);

}  // namespace offgrid::points
