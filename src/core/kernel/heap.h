// A binary max-heap in place, for one thread. std::sort and its kin are host functions.
#pragma once

#include <cstdint>

#include "core/kernel/config.h"

namespace offgrid::kernel {

// Puts `value` at `place` or below it, in a heap of `size` entries whose entry there is free.
template <class T>
OFFGRID_KERNEL_FN void sift_down(T* heap, int64_t size, int64_t place, T value) {
  for (int64_t child = 2 * place + 1; child < size; place = child, child = 2 * place + 1) {
    child += child + 1 < size && heap[child] < heap[child + 1] ? 1 : 0;
    if (!(value < heap[child])) {
      break;
    }
    heap[place] = heap[child];
  }
  heap[place] = value;
}

template <class T>
OFFGRID_KERNEL_FN void make_heap(T* values, int64_t size) {
  for (int64_t place = size / 2; place-- > 0;) {
    sift_down(values, size, place, values[place]);
  }
}

// Into ascending order.
template <class T>
OFFGRID_KERNEL_FN void heap_sort(T* values, int64_t size) {
  make_heap(values, size);
  while (size-- > 1) {
    const T last = values[size];
    values[size] = values[0];
    sift_down(values, size, 0, last);
  }
}

}  // namespace offgrid::kernel
