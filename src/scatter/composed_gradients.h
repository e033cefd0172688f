// The statistics' gradients written with differentiable ops, for second derivatives. First
// derivatives of src come from the fused kernels instead.
#pragma once

#include <ATen/core/Tensor.h>

#include "scatter/kernels.h"
#include "segment/grouping.h"

namespace offgrid::scatter {

struct Backward {
  segment::Grouping grouping;
  Statistic statistic;
  at::Tensor grad;
  at::Tensor src;
  at::Tensor start;   // may be undefined
  at::Tensor result;  // defined for div and the softmaxes
};

at::Tensor composed_source_gradient(const Backward& pass);
at::Tensor composed_start_gradient(const Backward& pass);

}  // namespace offgrid::scatter
