#pragma once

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

}  // namespace offgrid::kernel
