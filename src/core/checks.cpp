#include "core/checks.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>

#include <ATen/ops/constant_pad_nd.h>

namespace offgrid::core {
namespace {

bool is_floating(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kDouble || dtype == at::kHalf ||
         dtype == at::kBFloat16;
}

bool is_integer(at::ScalarType dtype) {
  return dtype == at::kLong || dtype == at::kInt || dtype == at::kShort || dtype == at::kChar ||
         dtype == at::kByte;
}

bool is_whole(const at::Scalar& value) {
  return !value.isFloatingPoint() ||
         (std::trunc(value.toDouble()) == value.toDouble() && std::abs(value.toDouble()) < 0x1p63);
}

}  // namespace

void check_strided(std::string_view op, std::string_view name, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.defined(), op, ": ", name, " is an undefined tensor");
  TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_nested(), op, ": ", name,
              " must be a dense tensor, but is sparse or nested");
}

void check_floating(std::string_view op, std::string_view name, const at::Tensor& tensor) {
  check_strided(op, name, tensor);
  TORCH_CHECK(is_floating(tensor.scalar_type()), op, ": ", name,
              " must be float16, bfloat16, float32 or float64, but is ", tensor.scalar_type());
}

void check_integer(std::string_view op, std::string_view name, at::ScalarType dtype) {
  TORCH_CHECK(is_integer(dtype), op, ": ", name, " must be an integer type, but is ", dtype);
}

void check_numeric(std::string_view op, std::string_view name, const at::Tensor& tensor) {
  check_strided(op, name, tensor);
  TORCH_CHECK(is_floating(tensor.scalar_type()) || is_integer(tensor.scalar_type()), op, ": ", name,
              " must hold floating-point or integer values, but is ", tensor.scalar_type());
}

void check_arithmetic(std::string_view op, std::string_view name, const at::Tensor& tensor) {
  check_numeric(op, name, tensor);
  TORCH_CHECK(tensor.is_floating_point() || tensor.element_size() >= 4, op, ": ", name,
              " must be floating point, int32 or int64, but is ", tensor.scalar_type());
}

void check_index(std::string_view op, std::string_view name, const at::Tensor& tensor) {
  check_strided(op, name, tensor);
  TORCH_CHECK(tensor.scalar_type() == at::kLong || tensor.scalar_type() == at::kInt, op, ": ", name,
              " must be int32 or int64, but is ", tensor.scalar_type());
}

void check_shape(std::string_view op, std::string_view name, const at::Tensor& tensor,
                 SizesRef sizes, std::string_view shape) {
  check_strided(op, name, tensor);
  const auto is_any = [](const SymInt& wanted) { return wanted.maybe_as_int().value_or(0) < 0; };
  const auto matches = [&](const SymInt& wanted, const SymInt& size) {
    return is_any(wanted) || agree(wanted, size);
  };
  if (!std::ranges::equal(sizes, tensor.sym_sizes(), matches)) {
    std::string known;
    for (const SymInt& size : sizes) {
      known += (known.empty() ? "" : ", ") + (is_any(size) ? "any" : c10::str(size));
    }
    TORCH_CHECK(false, op, ": ", name, " must be ", shape, ", here [", known, "], but has shape ",
                tensor.sym_sizes());
  }
}

void check_one_dimensional(std::string_view op, std::string_view name, const at::Tensor& tensor) {
  check_strided(op, name, tensor);
  TORCH_CHECK(tensor.dim() == 1, op, ": ", name, " must be 1-D, but has shape ",
              tensor.sym_sizes());
}

void check_same_device(std::string_view op, std::string_view name, const at::Tensor& tensor,
                       std::string_view other_name, const at::Tensor& other) {
  TORCH_CHECK(tensor.device() == other.device(), op, ": ", name, " is on ", tensor.device(),
              ", but ", other_name, " is on ", other.device(), "; they must be on the same device");
}

void check_like(std::string_view op, std::string_view name, const at::Tensor& tensor,
                SizesRef sizes, std::string_view other_name, const at::Tensor& other) {
  check_strided(op, name, tensor);
  check_same_device(op, name, tensor, other_name, other);
  TORCH_CHECK(tensor.scalar_type() == other.scalar_type(), op, ": ", name, " must be ",
              other.scalar_type(), " like ", other_name, ", but is ", tensor.scalar_type());
  TORCH_CHECK(std::ranges::equal(tensor.sym_sizes(), sizes, agree), op, ": ", name,
              " must have shape ", sizes, ", but has shape ", tensor.sym_sizes());
}

void check_arg(std::string_view op, const at::Tensor& arg, const at::Tensor& values) {
  check_strided(op, "arg", arg);
  check_same_device(op, "arg", arg, "its values", values);
  TORCH_CHECK(arg.scalar_type() == at::kLong &&
                  std::ranges::equal(arg.sym_sizes(), values.sym_sizes(), agree),
              op, ": arg must be int64 of shape ", values.sym_sizes(), ", but is ",
              arg.scalar_type(), " of shape ", arg.sym_sizes());
}

void check_not_negative(std::string_view op, std::string_view name, const SymInt& value) {
  TORCH_CHECK(!known_above(0, value), op, ": ", name, " must not be negative, but is ", value);
}

void check_fits(std::string_view op, std::string_view name, const at::Scalar& value,
                at::ScalarType dtype) {
  if (value.isSymbolic()) {
    return;
  }
  const size_t magnitude_bits = 8 * at::elementSize(dtype) - (dtype == at::kByte ? 0 : 1);
  const auto highest = static_cast<int64_t>((uint64_t{1} << magnitude_bits) - 1);
  const int64_t lowest = dtype == at::kByte ? 0 : -highest - 1;
  TORCH_CHECK(is_whole(value) && value.toLong() >= lowest && value.toLong() <= highest, op, ": ",
              name, " ", value.toDouble(), " does not fit in dtype ", dtype);
}

int64_t checked_dim(std::string_view op, int64_t dim, const at::Tensor& tensor) {
  TORCH_CHECK(dim >= -tensor.dim() && dim < tensor.dim(), op, ": dim ", dim,
              " is out of range for a tensor of shape ", tensor.sym_sizes());
  return dim < 0 ? dim + tensor.dim() : dim;
}

SymInt read_size(std::string_view op, const at::Tensor& values, int64_t extra,
                 std::string_view size_name) {
  if (known_equal(values.sym_numel(), 0)) {
    return extra - 1;
  }
  TORCH_CHECK(!values.is_meta(), op, ": ", size_name, " must be given for Meta tensors");
  if (is_traced(values)) {
    // The tracer can only name a size that is a symbol by itself. Kernels refuse negative values.
    const at::Tensor largest =
        at::constant_pad_nd(values.flatten(), {0, 1}, -std::min<int64_t>(extra, 1)).max();
    SymInt size = largest.to(at::kLong).add(extra).item().toSymInt();
    TORCH_SYM_CHECK(size.sym_ge(std::max<int64_t>(extra - 1, 0)), op, ": ", size_name,
                    " is out of range");
    return size;
  }
  const auto largest = (values.numel() == 1 ? values : values.max()).item<int64_t>();
  TORCH_CHECK(largest < std::numeric_limits<int64_t>::max() && SymInt::check_range(largest), op,
              ": value ", largest, " is out of range");
  return largest + extra;
}

}  // namespace offgrid::core
