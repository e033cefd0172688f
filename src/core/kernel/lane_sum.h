// Across the lanes of one pack of a ForEachPack.
#pragma once

#include <cstring>

#include "core/kernel/for_each.h"

namespace offgrid::kernel {

template <class A, class Pack>
OFFGRID_KERNEL_FN void copy_lanes(const Pack& pack, A (&lanes)[kPackLanes]) {
  static_assert(sizeof(Pack) == sizeof(lanes));
  memcpy(lanes, &pack, sizeof(Pack));
}

// On CUDA, W::load is only for global memory that the kernel does not write. This is for any.
template <class W, class A>
OFFGRID_KERNEL_FN auto pack_of(const A* lanes) {
  typename W::template Pack<A> pack;
  memcpy(&pack, lanes, sizeof(pack));
  return pack;
}

template <class A, class Pack>
OFFGRID_KERNEL_FN A lane_sum(const Pack& pack) {
  A lanes[kPackLanes];
  copy_lanes(pack, lanes);
  return ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) +
         ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7]));
}

}  // namespace offgrid::kernel
