#pragma once

#include "core/kernel/cpu/parallel.h"
#include "core/kernel/cpu/simd.h"
#include "core/kernel/for_each.h"

namespace offgrid::kernel {

// The items that are worth a thread's while.
inline int64_t grain_for(int64_t cost) { return ceil_div<int64_t>(16384, max<int64_t>(cost, 1)); }

template <class Body>
void run(const ForEach<Body>& work, const CpuContext& context) {
  cpu::balanced_for(work.count, grain_for(work.cost), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      work.body(i, context.faults);
    }
  });
}

template <class Body>
void run(const ForEachPack<Body>& work, const CpuContext& /*context*/) {
  cpu::balanced_for(work.count, grain_for(work.cost), [&](int64_t begin, int64_t end) {
    cpu::vectorised([&] {
      const Body body = work.body;  // which no store can then be thought to change
      for (int64_t i = begin; i < end; ++i) {
        body.template apply<cpu::Simd<kPackLanes>>(i);
      }
    });
  });
}

}  // namespace offgrid::kernel
