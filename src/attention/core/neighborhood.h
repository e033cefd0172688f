// The windows of neighbourhood attention, which are boxes: a query sees a key if every axis allows
// it.
#pragma once

#include "attention/core/interval.h"
#include "core/kernel/fast_divisor.h"

namespace offgrid::attention {

constexpr int kMaxAxes = 3;

// Coordinates with the same residue modulo the dilation are a problem of their own. The functions
// count within one residue, which has `count` coordinates. Both ends of their results never fall as
// the coordinate rises.
struct Axis {
  int size;
  int window;
  kernel::FastDivisor stride;
  int dilation;
  bool is_causal;
  int pitch;  // the tokens between two neighbouring coordinates

  [[nodiscard]] OFFGRID_SHARED_FN int count_of(int residue) const {
    return dilation == 1 ? size : kernel::ceil_div(size - residue, dilation);
  }

  [[nodiscard]] OFFGRID_SHARED_FN Interval keys_of(int query, int count) const {
    // The queries of one stride share the window of their leader.
    const int leader =
        kernel::min(stride.quotient(query) * stride.value + leader_place(), count - 1);
    if (is_causal) {
      return {kernel::max(leader - window + 1, 0), query + 1};
    }
    const int start = kernel::clamp(leader - window / 2, 0, count - window);
    return {start, start + window};
  }

  [[nodiscard]] OFFGRID_SHARED_FN Interval queries_of(int key, int count) const {
    const int end = first_starting_after(key, count);
    if (is_causal) {
      return {key, end};
    }
    return {key < window ? 0 : first_starting_after(key - window, count), end};
  }

 private:
  [[nodiscard]] OFFGRID_SHARED_FN int leader_place() const {
    return is_causal ? stride.value - 1 : stride.value / 2;
  }

  // The first query whose window starts after `key`, or `count`.
  [[nodiscard]] OFFGRID_SHARED_FN int first_starting_after(int key, int count) const {
    if (key >= count - window) {
      return count;
    }
    const int leader = key + (is_causal ? window : window / 2 + 1);
    return kernel::min(stride.quotient(leader - leader_place() + stride.value - 1) * stride.value,
                       count);
  }
};

// The outermost axis is first. Unused axes come last, and have one coordinate.
struct Neighborhood {
  Axis axes[kMaxAxes];
};

}  // namespace offgrid::attention
