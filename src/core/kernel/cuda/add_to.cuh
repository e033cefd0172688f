// Atomic additions that return nothing, and so never wait for memory.
#pragma once

#include <type_traits>

#include "core/kernel/cuda/lanes.cuh"

namespace offgrid::kernel::cuda {

// `target` is in global memory, and aligned like the pack.
template <class A, int kCount>
__device__ __forceinline__ void add_to(A* target, const Lanes<A, kCount>& pack) {
#if __CUDA_ARCH__ >= 900
  if constexpr (std::is_same_v<A, float> && kCount == 4) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(pack.lane[0]),
                 "f"(pack.lane[1]), "f"(pack.lane[2]), "f"(pack.lane[3]));
  } else
#endif
  {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      atomicAdd(target + i, pack.lane[i]);
    }
  }
}

}  // namespace offgrid::kernel::cuda
