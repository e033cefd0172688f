// The two kernels whose elements are independent, one element at a time.
#pragma once

#include <cstdint>

#include "segment/kernels.h"

namespace offgrid::segment {

OFFGRID_KERNEL_FN void join_element(const JoinParams& params, int64_t i,
                                    const kernel::FaultSink& faults) {
  using kernel::FaultKind;
  const int64_t batch = i / params.length;
  const int64_t value = params.values[i];
  const int64_t bound = params.step + (params.offsets ? 1 : 0);
  if (!kernel::in_range(value, bound)) {
    faults.report({params.offsets ? FaultKind::kOffsetOutOfRange : FaultKind::kIndexOutOfRange, i,
                   value, params.step});
  } else if (params.sorted && i > batch * params.length && value < params.values[i - 1]) {
    faults.report({params.offsets ? FaultKind::kOffsetDecreases : FaultKind::kIndexNotSorted, i,
                   value, params.values[i - 1]});
  }
  params.out[i] = kernel::clamp<int64_t>(value, 0, bound - 1) + batch * params.step;
}

template <class T>
OFFGRID_KERNEL_FN void place_element(const PlaceParams& params, int64_t i) {
  const Segments& segments = params.segments;
  const int64_t row = params.arg[i];
  if (kernel::in_range(row, segments.rows)) {
    const int64_t slice = segments.slices > 1 ? i / (segments.groups * segments.width) : 0;
    const int64_t column = segments.width > 1 ? i % segments.width : 0;
    static_cast<T*>(params.out)[segments.row_offset(slice, row) + column] =
        static_cast<const T*>(params.src)[i];
  }
}

}  // namespace offgrid::segment
