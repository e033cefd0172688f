// Kernels that place sites on space-filling curves.
#pragma once

#include <cstdint>

#include "voxels/key_kernels.h"

namespace offgrid::voxels {

constexpr int kMaxCurves = 8;
constexpr int kMaxDepth = 16;

struct Curve {
  bool is_hilbert;
  bool swaps_xy;
};

// Bit i of 16 goes to bit 3 i.
OFFGRID_KERNEL_FN uint64_t spread_bits(uint64_t bits) {
  bits = (bits | bits << 16U) & 0x0000ff0000ffU;
  bits = (bits | bits << 8U) & 0x00f00f00f00fU;
  bits = (bits | bits << 4U) & 0x0c30c30c30c3U;
  return (bits | bits << 2U) & 0x249249249249U;
}

// Hilbert's curve is that of Skilling (2004).
OFFGRID_KERNEL_FN uint64_t place_on_curve(const Site& site, Curve curve, int depth) {
  uint32_t c[kAxes]{static_cast<uint32_t>(site.cell[curve.swaps_xy ? 1 : 0]),
                    static_cast<uint32_t>(site.cell[curve.swaps_xy ? 0 : 1]),
                    static_cast<uint32_t>(site.cell[2])};
  for (int i = curve.is_hilbert ? depth - 1 : 0; i > 0; --i) {
    const uint32_t low = (1U << i) - 1;
    OFFGRID_UNROLL
    for (uint32_t& coordinate : c) {
      const bool is_set = (coordinate >> i & 1U) != 0;
      const uint32_t exchanged = is_set ? 0 : (c[0] ^ coordinate) & low;
      coordinate ^= exchanged;
      c[0] ^= is_set ? low : exchanged;
    }
  }
  uint64_t place = spread_bits(c[0]) << 2U | spread_bits(c[1]) << 1U | spread_bits(c[2]);
  for (int shift = 1; curve.is_hilbert && shift < 64; shift *= 2) {
    place ^= place >> shift;
  }
  return place;
}

// An item is a site.
struct CurveCodes {
  kernel::IndexView indices;
  int64_t rows;
  Grid grid;  // of 2^depth cells along each axis
  int depth;
  int curve_count;
  Curve curves[kMaxCurves];
  uint64_t* codes;

  OFFGRID_KERNEL_FN void operator()(int64_t row, const FaultSink& faults) const {
    Site site{};
    const bool is_inside = read_site(indices, row, grid, site, &faults);
    for (int i = 0; i < curve_count; ++i) {
      codes[i * rows + row] = is_inside ? static_cast<uint64_t>(site.cloud) << kAxes * depth |
                                              place_on_curve(site, curves[i], depth)
                                        : 0;
    }
  }
};

// One sort orders all curves, since their number leads the key. An item of these two is a code.
struct JoinCurves {
  const uint64_t* codes;
  int rows;
  int code_bits;
  uint64_t* keys;

  OFFGRID_KERNEL_FN void operator()(int64_t i, const FaultSink& /*faults*/) const {
    const uint64_t curve = static_cast<int>(i) / rows;
    keys[i] = curve << code_bits | (codes[i] & ((uint64_t{1} << code_bits) - 1));
  }
};

struct SplitCurves {
  const int* joined_order;
  int rows;
  int64_t* order;
  int64_t* inverse;

  OFFGRID_KERNEL_FN void operator()(int64_t i, const FaultSink& /*faults*/) const {
    const int first = static_cast<int>(i) / rows * rows;
    order[i] = joined_order[i] - first;
    inverse[joined_order[i]] = i - first;
  }
};

}  // namespace offgrid::voxels
