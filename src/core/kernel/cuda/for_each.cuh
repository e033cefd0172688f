#pragma once

#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/launch.cuh"
#include "core/kernel/for_each.h"

namespace offgrid::kernel {

template <class Body>
__global__ void for_each(const __grid_constant__ Body body, int64_t count, FaultSink faults) {
  if (cuda::thread_in_grid() < count) {
    body(cuda::thread_in_grid(), faults);
  }
}

template <class Body>
void run(const ForEach<Body>& work, const CudaContext& context) {
  constexpr int kThreads = 256;
  cuda::launch(for_each<Body>, ceil_div<int64_t>(work.count, kThreads), kThreads, context,
               work.body, work.count, context.faults);
}

constexpr int kPackThreads = 128;

template <class Body>
__global__ void __launch_bounds__(kPackThreads)
    for_each_pack(const __grid_constant__ Body body, int64_t count) {
  if (cuda::thread_in_grid() < count) {
    body.template apply<cuda::Unrolled<kPackLanes>>(cuda::thread_in_grid());
  }
}

template <class Body>
void run(const ForEachPack<Body>& work, const CudaContext& context) {
  cuda::launch(for_each_pack<Body>, ceil_div<int64_t>(work.count, kPackThreads), kPackThreads,
               context, work.body, work.count);
}

}  // namespace offgrid::kernel
