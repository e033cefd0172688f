// libtorch's switches that let matrix products give up precision.
#pragma once

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/Tensor.h>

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

}  // namespace offgrid::core
