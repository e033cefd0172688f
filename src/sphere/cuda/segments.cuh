// What the two Toeplitz kernels share: where a lane's segments lie in the source and the target.
#pragma once

#include <cstdint>

#include "core/kernel/cuda/fragments.cuh"
#include "core/kernel/fast_divisor.h"
#include "sphere/kernels.h"

namespace offgrid::sphere {

// The consecutive segments of one warp, which are the rows of its A.
struct WarpRows {
  __device__ __forceinline__ WarpRows(const ToeplitzParams& p, kernel::FastDivisor of_ring,
                                      int first)
      : segments(of_ring),
        first_plane(of_ring.quotient(first)),
        first_segment(first - first_plane * of_ring.value),
        planes_left(static_cast<int>(p.planes.count) - first_plane) {}

  // Calls body(i, plane, segment) for the lane's rows of each tile. Planes count from the first.
  template <int kRows, class Body>
  __device__ __forceinline__ void each_segment(const Body& body) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int place = first_segment + kernel::cuda::group_id() + i * kernel::cuda::kMmaM / 2;
      const int plane = segments.quotient(place);
      body(i, plane, place - plane * segments.value);
    }
  }

  template <class Sum>
  [[nodiscard]] __device__ __forceinline__ Sum bias(const ToeplitzParams& p, int plane) const {
    const auto channel = static_cast<uint32_t>(p.planes.first_channel + first_plane + plane);
    return p.planes.bias == nullptr
               ? 0
               : static_cast<const Sum*>(
                     p.planes.bias)[channel % static_cast<uint32_t>(p.planes.channels)];
  }

  kernel::FastDivisor segments;
  int first_plane;
  int first_segment;
  int planes_left;  // not positive for a warp beyond the end
};

// Rows beyond the end read some plane that exists.
template <class Source, int kRows>
class SourceLoader {
 public:
  __device__ SourceLoader(const ToeplitzParams& p, const WarpRows& rows) {
    using kernel::cuda::keep_in_register;
    base_ = keep_in_register(static_cast<const Source*>(p.planes.source) +
                             int64_t{rows.planes_left > 0 ? rows.first_plane : 0} * p.source_plane);
    rows.each_segment<kRows>([&](int i, int plane, int segment) {
      positions_[i] = keep_in_register(segment * p.source_advance);
      offsets_[i] =
          keep_in_register((plane < rows.planes_left ? plane : 0) * p.source_plane + positions_[i]);
    });
  }

  // `vec4` is a SourceVec4.
  __device__ __forceinline__ void fetch(const ToeplitzParams& p, uint2 vec4,
                                        kernel::cuda::RawVec4<Source> (&raw)[kRows]) const {
    const uint32_t after_seam = vec4.x - p.source_columns;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      raw[i] = kernel::cuda::Vec4::fetch(
          base_ + (offsets_[i] + (positions_[i] < vec4.y ? vec4.x : after_seam)));
    }
  }

 private:
  const Source* base_;
  uint32_t offsets_[kRows];
  uint32_t positions_[kRows];
};

// Of a strip's results for segment 0. One that the target lacks lies beyond the last column.
struct StripPlace {
  uint32_t offset;
  int column;
};

__device__ __forceinline__ StripPlace place_of(const ToeplitzParams& p, const Strip& strip) {
  const auto row = static_cast<uint32_t>(strip.row - p.planes.first_row);
  return {strip.kernel * p.target_plane + row * p.target_columns + strip.column,
          row < static_cast<uint32_t>(p.planes.rows) ? strip.column : p.target_columns};
}

template <class Target, class Sum>
__device__ __forceinline__ kernel::cuda::Lanes<Target, 2> rounded(Sum first, Sum second) {
  if constexpr (kernel::kIsHalfWidth<Target>) {
    return kernel::cuda::bit_cast<kernel::cuda::Lanes<Target, 2>>(
        kernel::cuda::round_pair<Target>(first, second));
  } else {
    return {{first, second}};
  }
}

}  // namespace offgrid::sphere
