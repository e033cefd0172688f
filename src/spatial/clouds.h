// How rows are shared out among the clouds of a batch or a stack.
#pragma once

#include <cstdint>

#include "core/kernel/config.h"

namespace offgrid::spatial {

// Rows are numbered in 32 bits, with room for a kernel to step past the last.
constexpr int64_t kMaxRows = 0x7ff00000;

struct Span {
  int begin;
  int end;

  [[nodiscard]] OFFGRID_SHARED_FN int size() const { return end - begin; }
  [[nodiscard]] OFFGRID_SHARED_FN bool holds(int row) const {
    return static_cast<unsigned>(row - begin) < static_cast<unsigned>(size());
  }
};

struct Clouds {
  int count = 0;
  int rows = 0;
  int common_size = 0;           // of every cloud, if there are no offsets
  const int* offsets = nullptr;  // [count + 1], rising from 0 to rows even if the counts were bad

  [[nodiscard]] OFFGRID_KERNEL_FN Span span(int cloud) const {
    return offsets != nullptr ? Span{offsets[cloud], offsets[cloud + 1]}
                              : Span{cloud * common_size, (cloud + 1) * common_size};
  }

  [[nodiscard]] OFFGRID_KERNEL_FN int cloud_of(int row) const {
    if (offsets == nullptr) {
      return count == 1 ? 0 : row / common_size;
    }
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (offsets[middle] <= row ? low : high) = middle;
    }
    return low;
  }

  // What the host knows about sizes without reading the counts.
  [[nodiscard]] int mean_size() const { return count > 0 ? rows / count : 0; }
  [[nodiscard]] int size_bound() const { return offsets != nullptr ? rows : common_size; }
};

}  // namespace offgrid::spatial
