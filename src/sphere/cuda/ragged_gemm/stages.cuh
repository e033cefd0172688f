// The tiles of a ragged GEMM, and the ring in shared memory through which their terms pass.
#pragma once

#include "core/kernel/cuda/fragments.cuh"
#include "core/kernel/cuda/tma.cuh"
#include "sphere/cuda/ragged_gemm/products.cuh"

namespace offgrid::sphere::ragged {

using kernel::ceil_div;
using kernel::cuda::Float4;
using kernel::cuda::kBoxRowBytes;
using kernel::cuda::kWarpSize;
using kernel::cuda::lane_id;

constexpr int kGroupWarps = 4;
constexpr int kRoleWarps = 2 * kGroupWarps;  // of producers, and of consumers
constexpr int kTileChannels = 8 * kRoleWarps;
constexpr int kLineUnit = 32;  // a tile has up to kTileUnits of these
constexpr int kTileUnits = 3;
constexpr int kTileLines = kTileUnits * kLineUnit;
constexpr int kSteps = 4;  // of 8 real terms, in a stage
constexpr int kMostStages = 6;

struct alignas(4) StageShape {
  uint8_t lines;  // 0 after the last tile
  uint8_t channels;
  bool ends_tile;
};

// What the consumers must know of a stage.
struct alignas(16) StageNote {
  float2* out;  // at the tile's first channel
  RowStarts out_rows;
  int first_line;
  StageShape shape;
};

struct RingState {
  StageNote notes[kMostStages];
  kernel::cuda::Mbarrier full[kMostStages];
  kernel::cuda::Mbarrier empty[kMostStages];
};

struct RingPlace {
  int slot = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance(int stages) {
    if (++slot == stages) {
      slot = 0;
      parity ^= 1U;
    }
  }
};

// A stage holds b's high parts, with kIsExact its low parts, and then `a` as it is. A line of b is
// a swizzled row. If b is complex, a step has the real parts of four terms, and then the imaginary.
template <class BatchType, bool kExact, bool kHopper>
struct Config {
  using Batch = BatchType;
  static constexpr bool kIsExact = kExact;
  static constexpr bool kIsHopper = kHopper;
  static constexpr int kTerms = kSteps * (Batch::kIsComplex ? 4 : 8);
  static constexpr int kPartBytes = kTileLines * kBoxRowBytes;
  static constexpr int kStartOfA = (kExact ? 2 : 1) * kPartBytes;
  // The padding lets half a warp read four terms of four channels without conflicts.
  static constexpr int kTermPitch = Batch::kRowsOfAHoldTerms ? 1 : kTileChannels + 4;
  static constexpr int kChannelPitch = Batch::kRowsOfAHoldTerms ? kTerms + 4 : 1;
  static constexpr int kStageBytes =
      kStartOfA +
      ceil_div<int>(kernel::max(kTerms * kTermPitch, kTileChannels* kChannelPitch) * sizeof(float2),
                    kernel::cuda::kSwizzleBytes) *
          kernel::cuda::kSwizzleBytes;

  static __device__ __forceinline__ int offset_of_a(int term, int channel) {
    return kStartOfA + (term * kTermPitch + channel * kChannelPitch) * sizeof(float2);
  }
};

// Of a line's piece of 16 bytes.
__device__ __forceinline__ int offset_of_b(int line, int piece) {
  return line * kBoxRowBytes + (piece ^ line % 8) * kernel::cuda::kAccessBytes;
}

// Along the lines of one product, and along its channels.
OFFGRID_SHARED_FN int2 count_tiles(Extents extents) {
  return {ceil_div(extents.lines, kTileLines), ceil_div(extents.channels, kTileChannels)};
}

}  // namespace offgrid::sphere::ragged
