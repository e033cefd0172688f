// Squared distances as integers that keep their order, which a warp reduces in one instruction.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/warp.cuh"
#include "core/kernel/ordered_key.h"

namespace offgrid::spatial::cuda {

using kernel::cuda::ballot;
using kernel::cuda::first_lane_with;
using kernel::cuda::kWarpSize;
using kernel::cuda::kWholeWarp;

template <class T>
using Rank = std::conditional_t<std::is_same_v<T, float>, int32_t, int64_t>;

template <class Integer>
constexpr Integer kHighest = std::numeric_limits<Integer>::max();

template <class T>
__device__ __forceinline__ Rank<T> rank_of(T squared) {
  return kernel::nonnegative_key(squared);
}

template <class T>
__device__ __forceinline__ Rank<T> infinite_rank() {
  return rank_of(kernel::kInfinity<T>);
}

__device__ __forceinline__ int32_t warp_max(int32_t value) {
  return __reduce_max_sync(kWholeWarp, value);
}

__device__ __forceinline__ int32_t warp_min(int32_t value) {
  return __reduce_min_sync(kWholeWarp, value);
}

__device__ __forceinline__ int64_t warp_max(int64_t value) {
  const auto own = static_cast<int32_t>(value >> 32);
  const int32_t high = warp_max(own);
  const uint32_t low =
      __reduce_max_sync(kWholeWarp, own == high ? static_cast<uint32_t>(value) : 0);
  return high * (int64_t{1} << 32) + low;
}

__device__ __forceinline__ int64_t warp_min(int64_t value) { return ~warp_max(~value); }

// Compares by rank, then by row, which is not negative.
__device__ __forceinline__ bool is_below(int32_t rank, int row, int32_t other_rank, int other_row) {
  const auto joined = [](int32_t high, int low) {
    return kernel::cuda::bit_cast<int64_t>(int2{low, high});
  };
  return joined(rank, row) < joined(other_rank, other_row);
}

__device__ __forceinline__ bool is_below(int64_t rank, int row, int64_t other_rank, int other_row) {
  return rank < other_rank || (rank == other_rank && row < other_row);
}

// A point's row with its distance. Among equal distances the lowest row always wins.
template <class T>
struct alignas(2 * sizeof(T)) Ranked {
  Rank<T> rank;
  int row;

  [[nodiscard]] __device__ __forceinline__ bool is_nearer_than(const Ranked& other) const {
    return is_below(rank, row, other.rank, other.row);
  }
  [[nodiscard]] __device__ __forceinline__ bool is_farther_than(const Ranked& other) const {
    return is_below(other.rank, row, rank, other.row);
  }
  [[nodiscard]] __device__ __forceinline__ Ranked nearest_in_warp() const {
    return lowest_row_at(warp_min(rank));
  }
  [[nodiscard]] __device__ __forceinline__ Ranked farthest_in_warp() const {
    return lowest_row_at(warp_max(rank));
  }
  [[nodiscard]] __device__ __forceinline__ Ranked lowest_row_at(Rank<T> wanted) const {
    return {wanted, warp_min(rank == wanted ? row : kHighest<int>)};
  }
};

}  // namespace offgrid::spatial::cuda
