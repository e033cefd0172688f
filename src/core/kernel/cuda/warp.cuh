// What the lanes of a warp work out together. All of them must call each of these.
#pragma once

#include <cstdint>

#include "core/kernel/cuda/launch.cuh"

namespace offgrid::kernel::cuda {

__device__ __forceinline__ uint32_t ballot(bool condition) {
  return __ballot_sync(kWholeWarp, condition ? 1 : 0);
}

using kernel::lowest_bit;

__device__ __forceinline__ int first_lane_with(bool condition) {
  return lowest_bit(ballot(condition));
}

// The next two reduce over the lanes whose numbers differ in the bits from kLow up to kEnd. Every
// one of them gets the result.
template <int kLow = 1, int kEnd = kWarpSize, class A>
__device__ __forceinline__ A warp_sum(A value) {
#pragma unroll
  for (int bit = kLow; bit < kEnd; bit *= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, bit);
  }
  return value;
}

template <int kLow = 1, int kEnd = kWarpSize, class A>
__device__ __forceinline__ A warp_max(A value) {
#pragma unroll
  for (int bit = kLow; bit < kEnd; bit *= 2) {
    value = fmax(value, __shfl_xor_sync(kWholeWarp, value, bit));
  }
  return value;
}

// The sum over this lane and those before it.
template <class T>
__device__ __forceinline__ T warp_prefix_sum(T value) {
  for (int step = 1; step < kWarpSize; step *= 2) {
    const T earlier = __shfl_up_sync(kWholeWarp, value, step);
    value += lane_id() >= step ? earlier : 0;
  }
  return value;
}

// Takes the lanes' words as the rows of a matrix of bits, and returns the rows of its transpose.
// Each round swaps the two off-diagonal quarters of every square of twice its size.
__device__ __forceinline__ uint32_t warp_transpose(uint32_t bits) {
  uint32_t low_halves = 0xffffU;
#pragma unroll
  for (int size = kWarpSize / 2; size > 0; size /= 2) {
    const uint32_t other = __shfl_xor_sync(kWholeWarp, bits, size);
    const bool is_upper = (lane_id() & size) == 0;
    const uint32_t kept = is_upper ? low_halves : ~low_halves;
    bits = (bits & kept) | (__funnelshift_l(other, other, is_upper ? size : -size) & ~kept);
    low_halves ^= low_halves << size / 2;
  }
  return bits;
}

// The first i in [low, high) for which reached(i), else high. A whole warp probes 32 places at a
// time, so a million entries take four dependent loads. If `reached` is not monotonic, the result
// still lies in [low, high] and is the same for every caller.
template <class Predicate>
__device__ __forceinline__ int64_t warp_search(int64_t low, int64_t high,
                                               const Predicate& reached) {
  while (low < high) {
    const auto step = ceil_div<int64_t>(high - low, kWarpSize);
    const int64_t probe = low + (lane_id() + 1) * step - 1;
    const unsigned votes = ballot(probe >= high || reached(probe));
    if (votes == 0) {
      return high;
    }
    low += lowest_bit(votes) * step;
    high = min(high, low + step - 1);
  }
  return high;
}

}  // namespace offgrid::kernel::cuda
