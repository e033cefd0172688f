// Bitonic networks for a whole warp. Each merge starts by comparing mirrored places, so that all
// comparisons ascend.
#pragma once

#include "core/kernel/cuda/launch.cuh"

namespace offgrid::spatial::cuda {

// Of this lane's key and that of lane ^ `partner`, the lower unless the lane has the bit `gap`.
template <class Key>
__device__ __forceinline__ Key exchanged(Key key, int partner, int gap) {
  const Key other = __shfl_xor_sync(kernel::cuda::kWholeWarp, key, partner);
  return (kernel::cuda::lane_id() & gap) == 0 ? kernel::min(key, other) : kernel::max(key, other);
}

// Sorts each run of 2 `gap` lanes, whose keys first rise and then fall.
template <class Key>
__device__ __forceinline__ Key merged_lanes(Key key, int gap = kernel::cuda::kWarpSize / 2) {
#pragma unroll
  for (; gap > 0; gap /= 2) {
    key = exchanged(key, gap, gap);
  }
  return key;
}

template <class Key>
__device__ __forceinline__ Key sorted_lanes(Key key) {
#pragma unroll
  for (int half = 1; half < kernel::cuda::kWarpSize; half *= 2) {
    key = merged_lanes(exchanged(key, 2 * half - 1, half), half / 2);
  }
  return key;
}

// From two sorted keys in each lane: `kept` gets the lowest 32, and the result is the others.
template <class Key>
__device__ __forceinline__ Key keep_lowest(Key& kept, Key others) {
  const Key mirrored =
      __shfl_xor_sync(kernel::cuda::kWholeWarp, others, kernel::cuda::kWarpSize - 1);
  const Key higher = kernel::max(kept, mirrored);
  kept = merged_lanes(kernel::min(kept, mirrored));
  return merged_lanes(higher);
}

// In shared or global memory. The comparisons past the end are left out.
template <class Key>
__device__ __forceinline__ void warp_sort(Key* keys, int count) {
  using kernel::cuda::kWarpSize;
  const auto size = static_cast<uint32_t>(count);
  __syncwarp();
  for (uint32_t half = 1; half < size; half *= 2) {
    for (uint32_t gap = half, partner = 2 * half - 1; gap > 0; gap /= 2, partner = gap) {
      for (uint32_t pair = kernel::cuda::lane_id();; pair += kWarpSize) {
        const uint32_t low = pair + (pair & ~(gap - 1));
        if (low >= size) {
          break;
        }
        if (const uint32_t high = low ^ partner; high < size) {
          const Key first = keys[low];
          const Key second = keys[high];
          if (second < first) {
            keys[low] = second;
            keys[high] = first;
          }
        }
      }
      __syncwarp();
    }
  }
}

}  // namespace offgrid::spatial::cuda
