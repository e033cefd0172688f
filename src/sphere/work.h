// What one call computes with, and how tensors get into and out of that form.
#pragma once

#include <string_view>

#include <ATen/core/Tensor.h>

#include "core/sizes.h"
#include "sphere/kernels.h"

namespace offgrid::sphere {

struct Work {
  // The CPU computes 16-bit results in float32.
  Work(std::string_view op_name, c10::Device on, at::ScalarType result_dtype);

  [[nodiscard]] Arithmetic arithmetic() const;
  // Whether kernels read and write this dtype as it is.
  [[nodiscard]] bool takes(at::ScalarType other) const;
  // Contiguous, and in a dtype that kernels read.
  [[nodiscard]] at::Tensor readable(const at::Tensor& tensor) const;

  std::string_view op;
  c10::Device device;
  at::ScalarType dtype;  // of the K-fold planes
  bool exact;
};

// A [B, C, rows, columns] result. Kernels fill `values`, which is contiguous.
class Result {
 public:
  Result(const Work& work, core::SizesRef sizes, at::ScalarType dtype);

  [[nodiscard]] at::Tensor finish(at::MemoryFormat format) const;

  at::Tensor values;

 private:
  const Work& work_;
  at::ScalarType dtype_;
};

}  // namespace offgrid::sphere
