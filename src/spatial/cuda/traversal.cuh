// A warp's way through the BVH to the leaves that can hold what one centre looks for. A Search has
//
//   rank(box, centre)       an Integer for one lane's box, or the highest one to leave it out
//   next(rank, first row)   the lane whose box to visit now, or -1
//   offer(squared distance, row, is in the cloud)   for one point in each lane
//   kIsByDistance           whether it pays to start near the centre
#pragma once

#include "spatial/cuda/bvh.cuh"

namespace offgrid::spatial::cuda {

template <class T, class Search>
class BvhTraversal {
 public:
  __device__ __forceinline__ BvhTraversal(const Bvh<T>& bvh, Span cloud, const Xyz<T>& centre,
                                          Search& search)
      : bvh_(bvh), cloud_(cloud), centre_(centre), search_(search) {}

  template <bool kHasTrunks>
  __device__ __forceinline__ void run() const {
    const auto branch = [&](int number) {
      visit(bvh_.leaves, own(kLeafSize), number * kWarpSize, [&](int leaf) {
        const int position = leaf * kLeafSize + kernel::cuda::lane_id();
        const Point<T> point = fetch(bvh_.points + position);
        search_.offer(squared_distance(point.at, centre_), point.row, cloud_.holds(position));
      });
    };
    if constexpr (kHasTrunks) {
      visit_all(bvh_.trunks, own(kTrunkSize), [&](int trunk) {
        visit(bvh_.branches, own(kBranchSize), trunk * kWarpSize, branch);
      });
    } else {
      visit_all(bvh_.branches, own(kBranchSize), branch);
    }
  }

 private:
  using Integer = typename Search::Integer;

  // The boxes of `size` points that hold some of the cloud.
  [[nodiscard]] __device__ __forceinline__ Span own(int size) const {
    return {cloud_.begin / size, kernel::ceil_div(cloud_.end, size)};
  }

  struct Judged {
    Integer rank;
    int row;
  };

  [[nodiscard]] __device__ __forceinline__ Judged judge(const Aabb<T>* boxes, Span span,
                                                        int first) const {
    const int number = first + kernel::cuda::lane_id();
    if (!span.holds(number)) {
      return {kHighest<Integer>, kHighest<int>};
    }
    const Aabb<T> box = fetch(boxes + number);
    return {search_.rank(box, centre_), box.first_row};
  }

  // Goes through the 32 boxes from `first` on.
  template <class Enter>
  __device__ __forceinline__ void visit(const Aabb<T>* boxes, Span span, int first,
                                        const Enter& enter) const {
    Judged box = judge(boxes, span, first);
    for (int lane = search_.next(box.rank, box.row); lane >= 0;
         lane = search_.next(box.rank, box.row)) {
      box.rank = lane == kernel::cuda::lane_id() ? kHighest<Integer> : box.rank;
      enter(first + lane);
    }
  }

  template <class Enter>
  __device__ __forceinline__ void visit_all(const Aabb<T>* boxes, Span span,
                                            const Enter& enter) const {
    const int steps = kernel::ceil_div(span.size(), kWarpSize);
    int step = 0;
    if constexpr (Search::kIsByDistance) {
      if (steps > 1) {
        Ranked<T> best{kHighest<Integer>, 0};
        for (int i = 0; i < steps; ++i) {
          const Integer rank = judge(boxes, span, span.begin + i * kWarpSize).rank;
          best = rank < best.rank ? Ranked<T>{rank, i} : best;
        }
        step = best.nearest_in_warp().row;
      }
    }
    for (int done = 0; done < steps; ++done, step = step + 1 < steps ? step + 1 : 0) {
      visit(boxes, span, span.begin + step * kWarpSize, enter);
    }
  }

  const Bvh<T>& bvh_;
  Span cloud_;
  Xyz<T> centre_;
  Search& search_;
};

template <bool kHasTrunks, class T, class Search>
__device__ __forceinline__ void walk(const Bvh<T>& bvh, Span cloud, const Xyz<T>& centre,
                                     Search& search) {
  BvhTraversal<T, Search>(bvh, cloud, centre, search).template run<kHasTrunks>();
}

}  // namespace offgrid::spatial::cuda
