// What the ops that multiply by a weight share.
#pragma once

#include <string_view>

#include "core/checks.h"
#include "core/precision.h"

namespace offgrid::transformer {

// `x` is [..., in], and `weight` [out, in], with its device and, under autocast, its dtype.
inline void check_projection(std::string_view op, std::string_view name, const at::Tensor& x,
                             const at::Tensor& weight) {
  core::check_floating(op, name, x);
  TORCH_CHECK(x.dim() >= 1, op, ": ", name, " must have an axis of features, but is a scalar");
  core::check_floating(op, "weight", weight);
  core::check_shape(op, "weight", weight, {-1, x.sym_size(-1)}, "[out, in]");
  core::check_same_device(op, "weight", weight, name, x);
  TORCH_CHECK(core::autocast_dtype(weight) == core::autocast_dtype(x), op, ": weight is ",
              weight.scalar_type(), ", but ", name, " is ", x.scalar_type());
}

// [..., in] as [rows, in].
inline at::Tensor as_rows(const at::Tensor& x) { return x.unsqueeze(0).flatten(0, -2); }

}  // namespace offgrid::transformer
