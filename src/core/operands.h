// Tensors as the operands of kernels that move whole vectors.
#pragma once

#include "core/kernel/any_array.h"
#include "core/launch.h"

namespace offgrid::core {

// Dense, and on 16 bytes. Differentiable.
inline at::Tensor aligned_rows(const at::Tensor& tensor) {
  const at::Tensor rows = dense(tensor);
  return !rows.defined() || vector_aligned({rows}) ? rows : rows.clone();
}

// Null for a tensor that is undefined or empty.
inline kernel::AnyArray array_of(const at::Tensor& tensor) {
  return tensor.defined() && tensor.numel() > 0
             ? kernel::AnyArray{.data = const_cast<void*>(input_data(tensor)),
                                .dtype = kernel_dtype(tensor.scalar_type())}
             : kernel::AnyArray{};
}

}  // namespace offgrid::core
