// The mask policy: which pairs of a query and a key count, beyond what the layout and the lengths
// say. Kernels ask about pairs, rows or whole tiles, and know no rule themselves.
#pragma once

#include <cstdint>

#include "core/kernel/config.h"

namespace offgrid::attention {

// The tokens from `first` to `last`, both included.
struct TokenRange {
  int first;
  int last;
};

struct Mask {
  bool causal;
  int causal_offset;  // keys - queries, which aligns the last query with the last key

  [[nodiscard]] OFFGRID_KERNEL_FN bool hides(int query, int key) const {
    return causal && key - query > causal_offset;
  }

  // Such a tile is skipped.
  [[nodiscard]] OFFGRID_KERNEL_FN bool hides_all(TokenRange queries, TokenRange keys) const {
    return hides(queries.last, keys.first);
  }

  // Only such a tile runs the code that masks.
  [[nodiscard]] OFFGRID_KERNEL_FN bool hides_any(TokenRange queries, TokenRange keys) const {
    return hides(queries.first, keys.last);
  }

  // Bit i is !hides(query, first_key + i).
  [[nodiscard]] OFFGRID_KERNEL_FN uint32_t visible_keys(int query, int first_key) const {
    return causal ? low_bits(query + causal_offset + 1 - first_key) : ~0U;
  }

  // Bit i is !hides(first_query + i, key).
  [[nodiscard]] OFFGRID_KERNEL_FN uint32_t visible_queries(int key, int first_query) const {
    return causal ? ~low_bits(key - causal_offset - first_query) : ~0U;
  }

 private:
  // For any count.
  static OFFGRID_KERNEL_FN uint32_t low_bits(int count) {
#ifdef __CUDACC__
    return __funnelshift_lc(~0U, 0, kernel::max(count, 0));
#else
    return static_cast<uint32_t>((uint64_t{1} << kernel::clamp(count, 0, 32)) - 1);
#endif
  }
};

}  // namespace offgrid::attention
