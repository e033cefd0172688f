// The points of a stack in order of cloud, then along a Hilbert curve, with a box around each leaf
// of 32 points, each branch of 32 leaves and, in large clouds, each trunk of 32 branches. A warp
// thus tests all children of a box with one load.
//
// Clouds keep their spans of positions, so the boxes at a border hold points of both.
#pragma once

#include "spatial/clouds.h"
#include "spatial/cuda/ranks.cuh"
#include "spatial/geometry.h"

namespace offgrid::spatial::cuda {

constexpr int kLeafSize = kWarpSize;
constexpr int kBranchSize = kLeafSize * kWarpSize;
constexpr int kTrunkSize = kBranchSize * kWarpSize;

template <class T>
struct alignas(16) Point {
  Xyz<T> at;  // NaN if any coordinate was not finite
  int row;
};

template <class T>
struct alignas(16) Aabb {
  Xyz<T> low;
  int first_row;  // the lowest. Ties go to the lowest, so this prunes equal points
  alignas(16) Xyz<T> high;

  static __device__ __forceinline__ Aabb empty() {
    constexpr T kFar = kernel::kInfinity<T>;
    return {{kFar, kFar, kFar}, kHighest<int>, {-kFar, -kFar, -kFar}};
  }

  static __device__ __forceinline__ Aabb around(const Xyz<T>& p, int row) {
    Aabb box = empty();
    if (p.is_finite()) {
      box = {p, row, p};
    }
    return box;
  }

  // Ignores NaN, and leaves first_row alone.
  __device__ __forceinline__ void include(const Aabb& other) {
    low = {fmin(low.x, other.low.x), fmin(low.y, other.low.y), fmin(low.z, other.low.z)};
    high = {fmax(high.x, other.high.x), fmax(high.y, other.high.y), fmax(high.z, other.high.z)};
  }

  // Around the boxes of all lanes.
  [[nodiscard]] __device__ __forceinline__ Aabb of_warp() const {
    Aabb box = *this;
    for (int step = 1; step < kWarpSize; step *= 2) {
      const auto swap = [&](const Xyz<T>& p) {
        return Xyz<T>{__shfl_xor_sync(kWholeWarp, p.x, step),
                      __shfl_xor_sync(kWholeWarp, p.y, step),
                      __shfl_xor_sync(kWholeWarp, p.z, step)};
      };
      box.include({swap(box.low), 0, swap(box.high)});
    }
    box.first_row = warp_min(first_row);
    return box;
  }

  // No point in the box has a lower rank.
  [[nodiscard]] __device__ __forceinline__ Rank<T> rank_from(const Xyz<T>& p) const {
    const auto gap = [](T from, T to, T at) { return fmax(fmax(from - at, at - to), T{0}); };
    return rank_of(
        squared_length(gap(low.x, high.x, p.x), gap(low.y, high.y, p.y), gap(low.z, high.z, p.z)));
  }

  // No point in the box has a higher squared distance.
  [[nodiscard]] __device__ __forceinline__ T farthest_from(const Xyz<T>& p) const {
    const auto span = [](T from, T to, T at) { return fmax(at - from, to - at); };
    return squared_length(span(low.x, high.x, p.x), span(low.y, high.y, p.y),
                          span(low.z, high.z, p.z));
  }
};

// Reads a struct that no running kernel writes, 16 bytes at a time.
template <class Record>
__device__ __forceinline__ Record fetch(const Record* source) {
  return kernel::cuda::bit_cast<Record>(kernel::cuda::Unrolled<1>::fetch(source));
}

// Each array is padded to whole branches, with NaN points and empty boxes.
template <class T>
struct Bvh {
  Point<T>* points = nullptr;
  Aabb<T>* leaves = nullptr;
  Aabb<T>* branches = nullptr;
  Aabb<T>* trunks = nullptr;  // optional
};

// Gives the BVH its trunks, if its clouds are large enough to repay a launch.
template <class T>
Bvh<T> with_trunks(Bvh<T> bvh, const Clouds& clouds, const kernel::CudaContext& context);

// In scratch memory. There must be at least one point.
template <class T>
Bvh<T> build_bvh(const Xyz<T>* xyz, const Clouds& clouds, const kernel::CudaContext& context);

}  // namespace offgrid::spatial::cuda
