// The score policy: how a dot product q . k becomes a score.
#pragma once

#include "core/kernel/config.h"

namespace offgrid::attention {

struct ScoreMod {
  double scale;

  // The score times `unit`, which lets a kernel work in base 2 at no cost. `dot` is an A, or a
  // vector of them.
  template <class A, class Dot>
  [[nodiscard]] OFFGRID_KERNEL_FN Dot score(Dot dot, A unit = 1) const {
    return dot * (static_cast<A>(scale) * unit);
  }

  // d score / d dot. It is the same for every pair, so it multiplies dQ and dK once, at the end.
  template <class A>
  [[nodiscard]] OFFGRID_KERNEL_FN A derivative() const {
    return static_cast<A>(scale);
  }
};

}  // namespace offgrid::attention
