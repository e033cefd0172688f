// Orders the rows of a stack by cloud, then along a Hilbert curve.
#pragma once

#include <cstdint>

#include "spatial/cuda/bvh.cuh"

namespace offgrid::spatial::cuda {

// With `keys`, clouds are in order but their rows only roughly so: sorting each branch by its keys
// finishes the work. Which of two near points comes first may vary, and changes no result.
struct CurveOrder {
  const uint32_t* rows;
  const uint32_t* keys;  // optional
};

// In scratch memory.
template <class T>
CurveOrder order_along_curve(const Xyz<T>* xyz, const Clouds& clouds,
                             const kernel::CudaContext& context);

// A bitonic sort by a block of kBranchSize threads: thread i gets the i-th lowest value.
__device__ __forceinline__ uint32_t sort_in_block(uint32_t value) {
  __shared__ uint32_t swapped[2][kBranchSize];
  const int thread = kernel::cuda::thread_in_block();
  int turn = 0;
#pragma unroll
  for (int run = 2; run <= kBranchSize; run *= 2) {
#pragma unroll
    for (int step = run / 2; step > 0; step /= 2) {
      uint32_t other = 0;
      if (step < kWarpSize) {
        other = __shfl_xor_sync(kWholeWarp, value, step);
      } else {
        turn = 1 - turn;
        swapped[turn][thread] = value;
        __syncthreads();
        other = swapped[turn][thread ^ step];
      }
      const bool keeps_lower = ((thread & step) == 0) == ((thread & run) == 0);
      value = keeps_lower ? min(value, other) : max(value, other);
    }
  }
  return value;
}

}  // namespace offgrid::spatial::cuda
