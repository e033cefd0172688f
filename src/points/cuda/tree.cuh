// The points of a stack in order of cloud, then along a Hilbert curve, with a box around each leaf
// of 32 points and each branch of 32 leaves. A warp thus tests a whole level with one load.
//
// Clouds keep their spans of positions, so the leaf and the branch at a border hold points of both.
#pragma once

#include "points/clouds.h"
#include "points/cuda/ranks.cuh"
#include "points/geometry.h"

namespace offgrid::points::cuda {

constexpr int kLeafSize = kWarpSize;
constexpr int kBranchSize = kLeafSize * kWarpSize;

template <class T>
struct alignas(16) Point {
  Xyz<T> at;  // NaN if any coordinate was not finite
  int row;
};

template <class T>
struct alignas(16) Box {
  alignas(16) Xyz<T> low;
  alignas(16) Xyz<T> high;

  static __device__ __forceinline__ Box empty() {
    constexpr T kFar = kernel::kInfinity<T>;
    return {{kFar, kFar, kFar}, {-kFar, -kFar, -kFar}};
  }

  static __device__ __forceinline__ Box around(const Xyz<T>& p) {
    Box box = empty();
    if (p.is_finite()) {
      box = {p, p};
    }
    return box;
  }

  // Ignores NaN.
  __device__ __forceinline__ void include(const Box& other) {
    low = {fmin(low.x, other.low.x), fmin(low.y, other.low.y), fmin(low.z, other.low.z)};
    high = {fmax(high.x, other.high.x), fmax(high.y, other.high.y), fmax(high.z, other.high.z)};
  }

  // Around the boxes of all lanes.
  [[nodiscard]] __device__ __forceinline__ Box of_warp() const {
    Box box = *this;
    for (int step = 1; step < kWarpSize; step *= 2) {
      const auto swap = [&](const Xyz<T>& p) {
        return Xyz<T>{__shfl_xor_sync(kWholeWarp, p.x, step),
                      __shfl_xor_sync(kWholeWarp, p.y, step),
                      __shfl_xor_sync(kWholeWarp, p.z, step)};
      };
      box.include({swap(box.low), swap(box.high)});
    }
    return box;
  }

  // No point in the box has a lower rank.
  [[nodiscard]] __device__ __forceinline__ Rank<T> rank_from(const Xyz<T>& p) const {
    const auto gap = [](T from, T to, T at) { return fmax(fmax(from - at, at - to), T{0}); };
    return rank_of(
        squared_length(gap(low.x, high.x, p.x), gap(low.y, high.y, p.y), gap(low.z, high.z, p.z)));
  }
};

// Reads a struct that no running kernel writes, 16 bytes at a time.
template <class Record>
__device__ __forceinline__ Record fetch(const Record* source) {
  return kernel::cuda::bit_cast<Record>(kernel::cuda::Unrolled<1>::fetch(source));
}

// Each array is padded to whole branches, with NaN points and empty boxes.
template <class T>
struct Tree {
  Point<T>* points = nullptr;
  Box<T>* leaves = nullptr;
  Box<T>* branches = nullptr;
};

// In scratch memory. There must be at least one point.
template <class T>
Tree<T> build_tree(const Xyz<T>* xyz, const Clouds& clouds, const kernel::CudaContext& context);

}  // namespace offgrid::points::cuda
