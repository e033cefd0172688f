// The sum of NSA's branches, each times its gate.
#pragma once

#include <ATen/core/Tensor.h>

namespace offgrid::attention {

// One to three results of `attend`, [B, H, L, Dv], and their gates, [B, H, L, branches], all of one
// dtype. It is differentiable once.
at::Tensor gated_sum(at::TensorList branches, const at::Tensor& gates);

}  // namespace offgrid::attention
