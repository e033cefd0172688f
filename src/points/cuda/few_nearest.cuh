// Up to three neighbours for many centres in small clouds, as interpolation asks for. A whole warp
// would be idle most of the time, so here a thread owns a centre. Its block brings the cloud into
// shared memory a part at a time, where each lane can scan a different leaf.
#pragma once

#include <cstdint>

#include "points/rules.h"
#include "spatial/cuda/bvh.cuh"

namespace offgrid::points::cuda {

using namespace spatial;
using namespace spatial::cuda;

constexpr int kFew = 3;
constexpr int kFewThreads = 512;

template <class T>
struct StagedLeaves {
  static constexpr int kLeaves = 512 / sizeof(T);
  Point<T> points[kLeaves * kLeafSize];
  Aabb<T> boxes[kLeaves];
};

template <class T>
class FewNearest {
 public:
  __device__ explicit FewNearest(const Xyz<T>& centre) : centre_(centre) {
#pragma unroll
    for (Ranked<T>& entry : best) {
      entry = {infinite_rank<T>() - 1, kHighest<int>};
    }
  }

  // The leaf with the nearest middle point goes first, and rules out most others. The nearest box
  // would often be a large one whose points are all far away.
  __device__ __forceinline__ void search(const StagedLeaves<T>& staged, int leaves) {
    Ranked<T> nearest{reach(), -1};
#pragma unroll 8
    for (int leaf = 0; leaf < leaves; ++leaf) {
      const Point<T> middle = staged.points[leaf * kLeafSize + kLeafSize / 2];
      const Rank<T> rank = rank_of(squared_distance(middle.at, centre_));
      nearest = rank < nearest.rank ? Ranked<T>{rank, leaf} : nearest;
    }
    if (nearest.row >= 0) {
      scan(staged, nearest.row);
    }

    const auto within_reach = [&](int first) {
      uint64_t bits = 0;
#pragma unroll 4
      for (int leaf = kernel::min(first + 64, leaves) - 1; leaf >= first; --leaf) {
        bits = 2 * bits + (staged.boxes[leaf].rank_from(centre_) <= reach() ? 1 : 0);
      }
      const bool has_nearest = kernel::in_range(nearest.row - first, 64);
      return has_nearest ? bits & ~(uint64_t{1} << (nearest.row - first)) : bits;
    };
    uint64_t low = within_reach(0);
    uint64_t high = within_reach(64);
    // The reach has shrunk since, and among duplicates only the first rows can still win.
    const auto next_leaf = [&] {
      while ((low | high) != 0) {
        const bool is_low = low != 0;
        const int leaf = __ffsll(static_cast<int64_t>(is_low ? low : high)) - 1 + (is_low ? 0 : 64);
        low &= low - 1;
        high &= is_low ? high : high - 1;
        const Aabb<T>& box = staged.boxes[leaf];
        if (Ranked<T>{box.rank_from(centre_), box.first_row}.is_nearer_than(best[kFew - 1])) {
          return leaf;
        }
      }
      return -1;
    };
    for (int leaf = next_leaf(); leaf >= 0; leaf = next_leaf()) {
      scan(staged, leaf);
    }
  }

  Ranked<T> best[kFew];

 private:
  [[nodiscard]] __device__ __forceinline__ Rank<T> reach() const { return best[kFew - 1].rank; }

  // Each lane starts at another point, which keeps the banks apart.
  __device__ __forceinline__ void scan(const StagedLeaves<T>& staged, int leaf) {
#pragma unroll 8
    for (int i = 0; i < kLeafSize; ++i) {
      const Point<T> point = staged.points[leaf * kLeafSize + (i ^ kernel::cuda::lane_id())];
      const Ranked<T> found{rank_of(squared_distance(point.at, centre_)), point.row};
      if (found.rank <= reach()) {
        const bool before[kFew]{found.is_nearer_than(best[0]), found.is_nearer_than(best[1]),
                                found.is_nearer_than(best[2])};
#pragma unroll
        for (int slot = kFew - 1; slot >= 0; --slot) {
          best[slot] = before[slot] ? found : best[slot];
          if (slot > 0 && before[slot - 1]) {
            best[slot] = best[slot - 1];
          }
        }
      }
    }
  }

  Xyz<T> centre_;
};

template <class T>
__global__ void __launch_bounds__(kFewThreads)
    find_few_nearest(const NearestParams params, const Bvh<T> bvh) {
  using Staged = StagedLeaves<T>;
  Staged& staged = *kernel::cuda::dynamic_shared<Staged>();
  const Search& search = params.search;
  const int thread = kernel::cuda::thread_in_block();
  const int first = static_cast<int>(blockIdx.x) * kFewThreads;
  const int end = kernel::min(first + kFewThreads, search.centres.rows);
  const Xyz<T> at =
      static_cast<const Xyz<T>*>(search.new_xyz)[kernel::min(first + thread, end - 1)];

  for (int next = first; next < end;) {
    const int number = search.centres.cloud_of(next);
    const Span cloud = search.points.span(number);
    const Span centres = search.centres.span(number);
    const bool is_own = centres.holds(first + thread);
    FewNearest<T> finder(at);
    for (int leaf = cloud.begin / kLeafSize; cloud.size() > 0 && leaf * kLeafSize < cloud.end;
         leaf += Staged::kLeaves) {
      const int leaves =
          kernel::min(Staged::kLeaves, kernel::ceil_div(cloud.end, kLeafSize) - leaf);
      __syncthreads();
#pragma unroll 4
      for (int i = thread; i < leaves * kLeafSize; i += kFewThreads) {
        Point<T> point = fetch(bvh.points + leaf * kLeafSize + i);
        point.at.x = cloud.holds(leaf * kLeafSize + i) ? point.at.x : kernel::kNotANumber<T>;
        staged.points[i] = point;
      }
      if (thread < leaves) {
        staged.boxes[thread] = fetch(bvh.leaves + leaf + thread);
      }
      __syncthreads();
      if (is_own && at.is_finite()) {
        finder.search(staged, leaves);
      }
    }
#pragma unroll
    for (int slot = 0; slot < kFew; ++slot) {
      const Ranked<T> found = finder.best[slot];
      if (is_own && slot < search.slots) {
        write_neighbour(params, first + thread, slot, cloud,
                        found.row != kHighest<int> ? kernel::cuda::bit_cast<T>(found.rank)
                                                   : kernel::kInfinity<T>,
                        found.row);
      }
    }
    next = centres.end;
  }
}

}  // namespace offgrid::points::cuda
