// The formula of ops::pointwise_crps, and its slopes. An item is a cell, which ranks its members by
// counting.
#pragma once

#include <cstdint>

#include "core/kernel/for_each.h"

namespace offgrid::sphere {

template <class A>
struct CellCrps {
  int64_t members;
  int64_t cells;  // of a sample
  A spread_weight;
  const A* forecasts;
  const A* observations;
  A* scores;  // one of these two is null
  A* slopes;

  OFFGRID_KERNEL_FN void operator()(int64_t item, const kernel::FaultSink& /*faults*/) const {
    const int64_t first = item / cells * members * cells + item % cells;
    const A truth = observations[item];
    const bool is_known = truth == truth;  // NOLINT(misc-redundant-expression): false for NaN
    const A share = 1 / static_cast<A>(members);
    A score = 0;
    for (int64_t e = 0; e < members; ++e) {
      const A own = forecasts[first + e * cells];
      int below = 0;
      for (int64_t other = 0; other < members; ++other) {
        const A value = forecasts[first + other * cells];
        below += static_cast<int>(other < e ? value <= own : value < own);
      }
      // The ranks' factors add up to 0, so subtracting the truth from every member changes nothing
      // but the rounding, which it lessens.
      const A error = own - truth;
      const A sign = static_cast<A>(static_cast<int>(error > 0) - static_cast<int>(error < 0));
      const A slope = sign * share - spread_weight * static_cast<A>(2 * below + 1 - members);
      score += slope * error;
      if (slopes != nullptr) {
        slopes[first + e * cells] = is_known ? slope : 0;
      }
    }
    if (scores != nullptr) {
      scores[item] = is_known ? score : 0;
    }
  }
};

}  // namespace offgrid::sphere
