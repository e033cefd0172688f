// Writing new tokens into a cache of keys and values.
#pragma once

#include <cstdint>

#include "core/kernel/dtype.h"
#include "core/kernel/for_each.h"

namespace offgrid::attention {

// An item is one feature of one new token, of its key or its value. A sample without new tokens has
// one item, which only checks its length.
struct AppendToCache {
  struct Copy {
    const void* source;
    void* cache;
    int64_t source_strides[4];
    int64_t cache_strides[4];
    int features;
  };

  Copy copies[2];
  int element_bytes;
  int heads;
  int tokens;
  int capacity;
  kernel::IndexView filled;
  int* lengths;  // with the new tokens; 0 after a fault

  [[nodiscard]] OFFGRID_SHARED_FN int64_t items_per_sample() const {
    return kernel::max<int64_t>(int64_t{heads} * tokens * (copies[0].features + copies[1].features),
                                1);
  }

  OFFGRID_KERNEL_FN void operator()(int64_t i, const kernel::FaultSink& faults) const {
    const int64_t sample = i / items_per_sample();
    const int64_t item = i % items_per_sample();
    const int64_t first = filled[sample];
    const bool fits = first >= 0 && first <= capacity - tokens;
    if (item == 0) {
      lengths[sample] = fits ? static_cast<int>(first) + tokens : 0;
      if (first < 0) {
        faults.report({kernel::FaultKind::kNegativeLength, sample, first, 0});
      } else if (!fits) {
        faults.report({kernel::FaultKind::kCacheFull, sample,
                       kernel::min(first, INT64_MAX - tokens) + tokens, capacity});
      }
    }
    if (!fits || tokens == 0 || heads == 0) {
      return;
    }
    const int width = copies[0].features + copies[1].features;
    const bool is_value = item % width >= copies[0].features;
    const Copy& copy = copies[is_value ? 1 : 0];
    const int64_t feature = item % width - (is_value ? copies[0].features : 0);
    const int64_t head = item / width % heads;
    const int64_t token = item / width / heads;
    const auto place = [&](const int64_t (&strides)[4], int64_t slot) {
      return sample * strides[0] + head * strides[1] + slot * strides[2] + feature * strides[3];
    };
    const int64_t from = place(copy.source_strides, token);
    const int64_t to = place(copy.cache_strides, first + token);
    if (element_bytes == 2) {
      static_cast<uint16_t*>(copy.cache)[to] = static_cast<const uint16_t*>(copy.source)[from];
    } else if (element_bytes == 4) {
      static_cast<uint32_t*>(copy.cache)[to] = static_cast<const uint32_t*>(copy.source)[from];
    } else {
      static_cast<uint64_t*>(copy.cache)[to] = static_cast<const uint64_t*>(copy.source)[from];
    }
  }
};

}  // namespace offgrid::attention
