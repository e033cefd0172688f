// Moves rings to another pitch. One side is not aligned, so a lane moves single cells, and has
// several on their way. A warp owns a stretch of one ring.
#include <cstdint>

#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/launch.cuh"
#include "core/kernel/cuda/ptx.cuh"
#include "core/kernel/fast_divisor.h"
#include "sphere/kernels.h"

namespace offgrid::sphere {
namespace {

using kernel::cuda::keep_in_register;
using kernel::cuda::kWarpSize;

constexpr int kWarps = 4;
constexpr int kInFlight = 12;
constexpr int kStretch = kInFlight * kWarpSize;

// With kRepeats, rings lie in their spans, and the warps of a long one take several stretches.
template <class Source, class Target, bool kRepeats>
__global__ void __launch_bounds__(kWarps* kWarpSize, sizeof(Source) == 8 ? 8 : 12)
    copy_rings(const CopyRingsParams p, unsigned stretches, unsigned plane_blocks,
               kernel::FastDivisor columns) {
  using One = kernel::cuda::Unrolled<1>;
  const unsigned warp = blockIdx.x % plane_blocks * kWarps + kernel::cuda::warp_id();
  const int64_t plane = blockIdx.x / plane_blocks;
  const int64_t row = warp / stretches;
  if (row >= p.source_shape.rows) {
    return;
  }
  const RingSpan span = kRepeats ? p.spans[row] : RingSpan{row * p.target_pitch, 0, 0};
  const int64_t length = kRepeats ? span.length : p.target_columns;
  const Source* ring =
      static_cast<const Source*>(p.source) + (plane * p.source_plane + row * p.source_pitch);
  Target* copy = static_cast<Target*>(p.target) + (plane * p.target_plane + span.start);
  const auto advance = static_cast<unsigned>(columns.remainder(kWarpSize));
  for (int64_t first = int64_t{warp % stretches} * kStretch + kernel::cuda::lane_id();
       first < length; first += int64_t{stretches} * kStretch) {
    const auto left = [&](int64_t end) {
      return static_cast<int>(kernel::min<int64_t>(end - first, kStretch));
    };
    const int wanted = left(length);
    const int present = kRepeats ? wanted : left(p.source_shape.columns);
    // A span starts fewer than kVec4 rings to the west.
    auto column = static_cast<unsigned>(
        columns.remainder(static_cast<int>(first + span.first_column) + kVec4 * columns.value));
    const Source* from = keep_in_register(kRepeats ? ring : ring + first);
    Target* to = keep_in_register(copy + first);
    One::Raw<Source> raw[kInFlight]{};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (const int at = i * kWarpSize; at < present) {
        raw[i] = One::fetch(kRepeats ? from + column : from + at);
      }
      column = min(column + advance, column + advance - columns.value);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (const int at = i * kWarpSize; at < wanted) {
        if constexpr (std::is_same_v<Source, Target>) {
          One::put(to + at, raw[i]);
        } else {
          One::store(to + at, One::widen<Source, Source>(raw[i]));
        }
      }
    }
  }
}

template <class Source, class Target>
void launch_copy(const CopyRingsParams& p, const kernel::CudaContext& context) {
  const bool repeats = p.spans != nullptr;
  const auto stretches =
      kernel::ceil_div<int64_t>(p.target_columns / (repeats ? p.source_shape.rows : 1), kStretch);
  const auto plane_blocks = kernel::ceil_div<int64_t>(p.source_shape.rows * stretches, kWarps);
  kernel::cuda::launch(
      repeats ? copy_rings<Source, Target, true> : copy_rings<Source, Target, false>,
      p.planes * plane_blocks, kWarps * kWarpSize, context, p, static_cast<unsigned>(stretches),
      static_cast<unsigned>(plane_blocks),
      kernel::FastDivisor(repeats ? p.source_shape.columns : 1));
}

}  // namespace

void run(const CopyRingsParams& params, const kernel::CudaContext& context) {
  kernel::visit_floating(params.target_dtype, [&](auto element) {
    using Target = decltype(element);
    params.source_dtype == params.target_dtype
        ? launch_copy<Target, Target>(params, context)
        : launch_copy<kernel::Accumulator<Target>, Target>(params, context);
  });
}

}  // namespace offgrid::sphere
