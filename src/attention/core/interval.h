// Runs of consecutive tokens.
#pragma once

#include <cstdint>

#include "core/kernel/config.h"

namespace offgrid::attention {

// For any count.
OFFGRID_KERNEL_FN uint32_t low_bits(int count) {
#ifdef __CUDACC__
  return __funnelshift_lc(~0U, 0, kernel::max(count, 0));
#else
  return static_cast<uint32_t>((uint64_t{1} << kernel::clamp(count, 0, 32)) - 1);
#endif
}

// From `begin` up to but not including `end`. It is empty if end <= begin.
struct alignas(8) Interval {
  int begin;
  int end;

  [[nodiscard]] OFFGRID_SHARED_FN bool is_empty() const { return end <= begin; }
  [[nodiscard]] OFFGRID_SHARED_FN int size() const { return is_empty() ? 0 : end - begin; }

  [[nodiscard]] OFFGRID_SHARED_FN Interval operator&(Interval other) const {
    return {kernel::max(begin, other.begin), kernel::min(end, other.end)};
  }

  // Bit i says whether it holds first + i.
  [[nodiscard]] OFFGRID_KERNEL_FN uint32_t bits_from(int first) const {
    return low_bits(end - first) & ~low_bits(begin - first);
  }
};

}  // namespace offgrid::attention
