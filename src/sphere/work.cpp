#include "sphere/work.h"

#include <ATen/ops/empty_like.h>

#include "core/launch.h"
#include "core/precision.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;

// libtorch's own copy between the two memory formats reads or writes one element of a cache line.
void transpose(const Work& work, const Tensor& source, Shape shape, const Tensor& target) {
  core::Launch(work.op, work.device)
      .on_cuda(TransposeParams{.source_dtype = core::kernel_dtype(source.scalar_type()),
                               .target_dtype = core::kernel_dtype(target.scalar_type()),
                               .count = source.size(0),
                               .source_shape = shape,
                               .source = core::input_data(source),
                               .target = core::output_data(target)});
}

}  // namespace

Work::Work(std::string_view op_name, c10::Device on, at::ScalarType result_dtype)
    : op(op_name),
      device(on),
      dtype(on.is_cuda() ? result_dtype : core::sum_dtype(result_dtype)),
      exact(dtype == at::kFloat && !core::allows_tf32()) {}

Arithmetic Work::arithmetic() const { return {.dtype = core::kernel_dtype(dtype), .exact = exact}; }

bool Work::takes(at::ScalarType other) const {
  return other == dtype || other == core::sum_dtype(dtype);
}

Tensor Work::readable(const Tensor& tensor) const {
  if (takes(tensor.scalar_type()) && tensor.is_contiguous()) {
    return tensor.resolve_neg();
  }
  Tensor copy = core::allocate(tensor.sym_sizes(), dtype, device);
  if (device.is_cuda() && takes(tensor.scalar_type()) &&
      tensor.is_contiguous(at::MemoryFormat::ChannelsLast)) {
    transpose(*this, tensor.resolve_neg(),
              {.rows = tensor.size(2) * tensor.size(3), .columns = tensor.size(1)}, copy);
    return copy;
  }
  return copy.copy_(tensor);
}

Result::Result(const Work& work, core::SizesRef sizes, at::ScalarType dtype)
    : values(core::allocate(sizes, work.takes(dtype) ? dtype : work.dtype, work.device)),
      work_(work),
      dtype_(dtype) {}

Tensor Result::finish(at::MemoryFormat format) const {
  if (!values.is_cuda() || values.is_contiguous(format)) {
    return values.to(dtype_, /*non_blocking=*/false, /*copy=*/false, format);
  }
  const Tensor turned = at::empty_like(values, format);
  transpose(work_, values, {.rows = values.size(1), .columns = values.size(2) * values.size(3)},
            turned);
  return turned.to(dtype_);
}

}  // namespace offgrid::sphere
