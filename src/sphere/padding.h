// The GPU's fast products take rows of points that start on 16 bytes. Rings that are not whole
// vec4s would break that, so the sparse stage then writes padded rings for the channel GEMM.
#pragma once

#include <cstdint>

#include "core/launch.h"
#include "sphere/work.h"

namespace offgrid::sphere {

// On CUDA, between views that end in [rows, dense columns], and whose planes are evenly spaced. The
// target's rings are cut short or filled up with zeros. With `spans` it has one row, which those
// divide.
inline void copy_rings(const Work& work, const at::Tensor& source, const at::Tensor& target,
                       const RingSpan* spans = nullptr) {
  const at::Tensor from = source.view({-1, source.size(-2), source.size(-1)});
  const at::Tensor to = target.view({-1, target.size(-2), target.size(-1)});
  core::Launch(work.op, work.device)
      .on_cuda(CopyRingsParams{.source_dtype = core::kernel_dtype(from.scalar_type()),
                               .target_dtype = core::kernel_dtype(to.scalar_type()),
                               .planes = from.size(0),
                               .source_shape = {.rows = from.size(1), .columns = from.size(2)},
                               .source_plane = from.stride(0),
                               .source_pitch = from.stride(1),
                               .target_plane = to.stride(0),
                               .target_pitch = to.stride(1),
                               .target_columns = to.size(2),
                               .spans = spans,
                               .source = from.const_data_ptr(),
                               .target = to.mutable_data_ptr()});
}

// Fields here are [samples, groups, channels, rows, columns], and the GEMM's operands have their
// padded points in place of the last two.
class Padding {
 public:
  Padding(const Work& work, int64_t columns)
      : work_(work),
        is_needed_(work.device.is_cuda() && work.dtype != at::kDouble && columns % kVec4 != 0),
        pitch_(is_needed_ ? kernel::ceil_div<int64_t>(columns, kSegment) * kSegment : columns) {}

  [[nodiscard]] int64_t pitch() const { return pitch_; }

  [[nodiscard]] at::Tensor source(const at::Tensor& fields) const {
    if (!is_needed_) {
      return fields.flatten(3);
    }
    const at::Tensor rings = rings_for(fields, work_.dtype);
    copy_rings(work_, fields, rings);
    return rings.flatten(3);
  }

  // Calls write(operand), and leaves the result in `fields`.
  template <class Write>
  void fill(const at::Tensor& fields, const Write& write) const {
    const at::Tensor rings = is_needed_ ? rings_for(fields, fields.scalar_type()) : fields;
    write(rings.flatten(3));
    if (is_needed_) {
      copy_rings(work_, rings, fields);
    }
  }

 private:
  [[nodiscard]] at::Tensor rings_for(const at::Tensor& fields, at::ScalarType dtype) const {
    return core::allocate({fields.size(0), fields.size(1), fields.size(2), fields.size(3), pitch_},
                          dtype, work_.device);
  }

  const Work& work_;
  bool is_needed_;
  int64_t pitch_;
};

}  // namespace offgrid::sphere
