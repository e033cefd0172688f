// Reductions over the lanes of a warp whose numbers differ in the bits from kLow up to kEnd. Every
// one of them gets the result.
#pragma once

#include "core/kernel/cuda/launch.cuh"

namespace offgrid::attention {

template <int kLow = 1, int kEnd = kernel::cuda::kWarpSize, class A>
__device__ __forceinline__ A warp_sum(A value) {
#pragma unroll
  for (int bit = kLow; bit < kEnd; bit *= 2) {
    value += __shfl_xor_sync(kernel::cuda::kWholeWarp, value, bit);
  }
  return value;
}

template <int kLow = 1, int kEnd = kernel::cuda::kWarpSize, class A>
__device__ __forceinline__ A warp_max(A value) {
#pragma unroll
  for (int bit = kLow; bit < kEnd; bit *= 2) {
    value = fmax(value, __shfl_xor_sync(kernel::cuda::kWholeWarp, value, bit));
  }
  return value;
}

__device__ __forceinline__ uint32_t warp_votes(bool vote) {
  return __ballot_sync(kernel::cuda::kWholeWarp, vote ? 1 : 0);
}

__device__ __forceinline__ int lowest_bit(uint32_t bits) {
  return __ffs(static_cast<int>(bits)) - 1;
}

}  // namespace offgrid::attention
