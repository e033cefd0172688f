// How the transformer's kernels are launched. All are bound by memory, and each is written once, as
//
//   template <class T, class W, class Team> void apply(int64_t item, const FaultSink&) const
//
// T is the element type, and W a lane policy (cpu::Simd or cuda::Unrolled). A Team owns an item:
// one thread, or on CUDA a warp if the kernel has kReducesRows. It has kSize members, and offers
// member(), sum(value), max(value), and the lane policy OneLane.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/kernel/context.h"
#include "core/kernel/dtype.h"

namespace offgrid::transformer {

using kernel::DType;
using kernel::FaultSink;

constexpr int kWideLanes = 8;

// W::kLanes, where `is_aligned` says that every row starts on 16 bytes, and has whole wide vectors.
constexpr int lanes_for(DType dtype, bool is_aligned) {
  return is_aligned && dtype != DType::kDouble ? kWideLanes : 1;
}

template <class Kernel>
struct Launchable {
  DType dtype;
  int lanes;
  int64_t items;
  int64_t cost;  // of an item, in elements
  Kernel kernel;
};

// Calls visitor(T{}, std::integral_constant<int, lanes>{}).
template <class Visitor>
void visit_lanes(DType dtype, int lanes, const Visitor& visitor) {
  kernel::visit_floating(dtype, [&](auto element) {
    if constexpr (!std::is_same_v<decltype(element), double>) {
      if (lanes == kWideLanes) {
        visitor(element, std::integral_constant<int, kWideLanes>{});
        return;
      }
    }
    visitor(element, std::integral_constant<int, 1>{});
  });
}

// Calls body(value) for each lane.
template <class W, class Pack, class Body>
OFFGRID_KERNEL_FN void for_each_lane(Pack pack, const Body& body) {
  W::each(pack, [&](auto lane) {
    body(lane);
    return lane;
  });
}

template <class W, class A, class Pack>
OFFGRID_KERNEL_FN A sum_of_lanes(Pack pack) {
  A sum = 0;
  for_each_lane<W>(pack, [&](A lane) { sum += lane; });
  return sum;
}

template <class Kernel>
void run(const Launchable<Kernel>& work, const kernel::CpuContext& context);
template <class Kernel>
void run(const Launchable<Kernel>& work, const kernel::CudaContext& context);

}  // namespace offgrid::transformer
