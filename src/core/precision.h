// The precision of sums and matrix products, and libtorch's switches that lower it.
#pragma once

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/Tensor.h>

#include "core/kernel/arithmetic.h"
#include "core/launch.h"

namespace offgrid::core {

inline bool allows_tf32() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

// The dtype in which autocast would hand `tensor` to a matrix product.
inline at::ScalarType autocast_dtype(const at::Tensor& tensor) {
  const bool is_cast = tensor.scalar_type() != at::kDouble && !tensor.is_meta() &&
                       at::autocast::is_autocast_enabled(tensor.device().type());
  return is_cast ? at::autocast::get_autocast_dtype(tensor.device().type()) : tensor.scalar_type();
}

// The dtype in which values of `dtype` are added up.
inline at::ScalarType sum_dtype(at::ScalarType dtype) {
  return dtype == at::kDouble ? at::kDouble : at::kFloat;
}

inline kernel::Arithmetic arithmetic_for(at::ScalarType dtype) {
  return {.dtype = kernel_dtype(dtype), .exact = dtype == at::kFloat && !allows_tf32()};
}

}  // namespace offgrid::core
