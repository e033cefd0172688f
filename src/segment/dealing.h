// Which unsorted float sums on CUDA take cuda/deal_to_windows.cuh. The host must know too, since it
// would otherwise sort them.
#pragma once

#include <cstdint>

namespace offgrid::segment {

constexpr int64_t kMostDealtPacks = 1 << 26;  // at a time, of four columns each

// Smaller sums are faster in a few passes over all rows, and wider rows in sorted order.
constexpr bool dealing_pays(int64_t rows, int64_t groups, int64_t width) {
  const int64_t packs = width > 4 ? 2 : 1;
  const int64_t least_bytes = width == 8 ? 128 << 20 : 96 << 20;
  return width >= 3 && width <= 8 && groups <= kMostDealtPacks / (2 * packs) &&
         groups * packs * 16 > least_bytes && rows >= 2 * groups;
}

}  // namespace offgrid::segment
