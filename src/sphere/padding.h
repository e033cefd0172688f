// The GPU's fast products take rows of points that start on 16 bytes. Rings that are not whole
// vec4s would break that, so the channel GEMM then works on padded rows.
#pragma once

#include <cstdint>

#include "core/launch.h"
#include "sphere/work.h"

namespace offgrid::sphere {

class Padding {
 public:
  Padding(const Work& work, int64_t columns)
      : work_(work),
        is_needed_(work.device.is_cuda() && work.dtype != at::kDouble && columns % kVec4 != 0) {}

  [[nodiscard]] int64_t pitch(int64_t points) const {
    constexpr int64_t kAlignment = 8;
    return is_needed_ ? kernel::ceil_div(points, kAlignment) * kAlignment : points;
  }

  // The start of `workspace`, as [samples, groups, rows, pitch].
  [[nodiscard]] at::Tensor rows_in(const at::Tensor& workspace, int64_t samples, int64_t groups,
                                   int64_t rows, int64_t points) const {
    const int64_t row = pitch(points);
    return workspace.as_strided({samples, groups, rows, row},
                                {groups * rows * row, rows * row, row, 1});
  }

  // Those rows as planes, for the sparse stage.
  [[nodiscard]] static at::Tensor planes_of(const at::Tensor& rows, Shape shape) {
    return rows.as_strided({rows.numel() / rows.size(3), shape.rows, shape.columns},
                           {rows.size(3), shape.columns, 1});
  }

  void clear(const at::Tensor& rows, int64_t points) const {
    if (is_needed_) {
      rows.slice(3, points).zero_();
    }
  }

  [[nodiscard]] at::Tensor source(const at::Tensor& fields) const {
    if (!is_needed_) {
      return fields;
    }
    const at::Tensor rows = rows_for(fields);
    rows.slice(3, 0, fields.size(3)).copy_(fields);
    clear(rows, fields.size(3));
    return rows;
  }

  // Calls write(rows), and leaves the result in `fields`.
  template <class Write>
  void fill(const at::Tensor& fields, const Write& write) const {
    const at::Tensor rows = is_needed_ ? rows_for(fields) : fields;
    write(rows);
    if (is_needed_) {
      fields.copy_(rows.slice(3, 0, fields.size(3)));
    }
  }

 private:
  [[nodiscard]] at::Tensor rows_for(const at::Tensor& fields) const {
    return core::allocate({fields.size(0), fields.size(1), fields.size(2), pitch(fields.size(3))},
                          fields.scalar_type(), work_.device);
  }

  const Work& work_;
  bool is_needed_;
};

}  // namespace offgrid::sphere
