// Gaussians times a cosine envelope, each differentiated by the length any number of times.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/kernel/for_each.h"

namespace offgrid::graph {

// An item is one of 2^lane_bits lanes, which share out an edge's row.
template <class A>
struct RadialBasis {
  int64_t count;
  int lane_bits;
  int gaussian_order;
  int envelope_order;
  A cutoff;
  const A* lengths;
  const A* centres;
  const A* widths;
  A* out;  // [E, count + 1]

  OFFGRID_KERNEL_FN void operator()(int64_t item, const kernel::FaultSink& /*faults*/) const {
    const int64_t edge = item >> lane_bits;
    const A length = lengths[edge];
    const A factor = envelope(length);
    A* const row = out + edge * (count + 1);
    int64_t k = item - (edge << lane_bits);
    for (; k < count; k += 1 << lane_bits) {
      row[k] = factor == 0 ? 0 : factor * gaussian((length - centres[k]) / widths[k], widths[k]);
    }
    if (k == count) {
      row[count] = gaussian_order == 0 ? factor : 0;
    }
  }

 private:
  [[nodiscard]] OFFGRID_KERNEL_FN A envelope(A length) const {
    if (length >= cutoff) {
      return 0;
    }
    const A rate = static_cast<A>(M_PI) / cutoff;
    A value = (envelope_order % 2 == 0 ? std::cos(rate * length) : std::sin(rate * length)) / 2;
    for (int order = 0; order < envelope_order; ++order) {
      value *= order % 2 == 0 ? -rate : rate;
    }
    return envelope_order == 0 ? value + static_cast<A>(0.5) : value;
  }

  // By the recurrence of the Hermite polynomials.
  [[nodiscard]] OFFGRID_KERNEL_FN A gaussian(A u, A width) const {
    // e^-40 is below float64's rounding, and the subnormal numbers beyond it are slow on a CPU.
    if (u * u > 80) {
      return 0;
    }
    A value = std::exp(-u * u / 2);
    A before = 0;
    for (int order = 0; order < gaussian_order; ++order) {
      const A next = -(u * value + static_cast<A>(order) * before / width) / width;
      before = value;
      value = next;
    }
    return value;
  }
};

}  // namespace offgrid::graph
