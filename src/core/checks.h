// Argument checks. Each throws c10::Error naming the op, the argument, what was expected and what
// came.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include <ATen/core/Tensor.h>

#include "core/sizes.h"

namespace offgrid::core {

// Undefined tensors cross the dispatcher as absent ones.
inline std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

// Defined, and neither sparse nor nested.
void check_strided(std::string_view op, std::string_view name, const at::Tensor& tensor);

// float16, bfloat16, float32 or float64.
void check_floating(std::string_view op, std::string_view name, const at::Tensor& tensor);

// uint8, int8, int16, int32 or int64.
void check_integer(std::string_view op, std::string_view name, at::ScalarType dtype);

// Either of the above.
void check_numeric(std::string_view op, std::string_view name, const at::Tensor& tensor);

// Floating point, int32 or int64: what kernel::DType lists.
void check_arithmetic(std::string_view op, std::string_view name, const at::Tensor& tensor);

// int32 or int64.
void check_index(std::string_view op, std::string_view name, const at::Tensor& tensor);

// `shape` is for the message. Sizes of -1 in `sizes` match any.
void check_shape(std::string_view op, std::string_view name, const at::Tensor& tensor,
                 SizesRef sizes, std::string_view shape);

void check_one_dimensional(std::string_view op, std::string_view name, const at::Tensor& tensor);

void check_same_device(std::string_view op, std::string_view name, const at::Tensor& tensor,
                       std::string_view other_name, const at::Tensor& other);

// `tensor` has these sizes, and the dtype and device of `other`.
void check_like(std::string_view op, std::string_view name, const at::Tensor& tensor,
                SizesRef sizes, std::string_view other_name, const at::Tensor& other);

// `arg` is int64, with the sizes and device of `values`.
void check_arg(std::string_view op, const at::Tensor& arg, const at::Tensor& values);

void check_not_negative(std::string_view op, std::string_view name, const SymInt& value);

// The integer `dtype` holds `value` exactly.
void check_fits(std::string_view op, std::string_view name, const at::Scalar& value,
                at::ScalarType dtype);

// `dim` counted from the front.
int64_t checked_dim(std::string_view op, int64_t dim, const at::Tensor& tensor);

// A size that the caller left out: `extra` more than the largest of `values`, or than -1 if there
// are none. It waits for the device, so the error for Meta tensors asks for the argument
// `size_name`. Traced values give a new symbol.
SymInt read_size(std::string_view op, const at::Tensor& values, int64_t extra,
                 std::string_view size_name);

}  // namespace offgrid::core
