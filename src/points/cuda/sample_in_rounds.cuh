// Farthest point sampling of a large cloud, many picks at a time. A thread owns a bucket of points
// that lie together on the tree's curve. In each round:
//
//   1. every thread tests its bucket's box against the last picks;
//   2. warps update the buckets that a pick can reach, and find the farthest point of each;
//   3. every warp nominates its best buckets;
//   4. one warp picks among the nominees for as long as no other point could be farther.
#pragma once

#include "points/cuda/tree.cuh"
#include "points/rules.h"

namespace offgrid::points::cuda {

using kernel::cuda::thread_in_block;
using kernel::cuda::thread_in_warp;
using kernel::cuda::warp_in_block;

// Ranks below every distance.
constexpr int kNotFinite = -1;
constexpr int kTaken = -2;

template <class T>
__device__ __forceinline__ Rank<T> first_rank(const Xyz<T>& p) {
  return p.is_finite() ? infinite_rank<T>() : kNotFinite;
}

constexpr int kBuckets = kWarpSize * kWarpSize;
constexpr int kPointsPerLane = 4;
constexpr int kStride = kPointsPerLane * kWarpSize;  // a bucket is a whole number of these
constexpr int kNomineesPerWarp = 2;
constexpr int kPicksPerRound = 32;  // the bits of Visit::picks

template <class T>
struct Summary {
  Point<T> farthest;
  Rank<T> rank;
  Rank<T> second;  // the highest rank of the bucket's other points
  Rank<T> after;   // the same, once `farthest` has been picked
};

struct alignas(8) Visit {
  uint32_t picks;
  int16_t bucket;
  bool loses_farthest;
};

template <class T>
struct Board {
  Summary<T> buckets[kBuckets];
  Visit visits[kBuckets];
  Summary<T> nominees[kNomineesPerWarp * kWarpSize];
  Rank<T> best_left_out[kWarpSize];
  Point<T> picks[kPicksPerRound];
  int pick_count;
  int visit_count;
};

// Buckets start on multiples of their size, so that they are made of whole leaves.
class Buckets {
 public:
  __device__ explicit Buckets(Span cloud)
      : cloud_(cloud),
        origin_(cloud.begin / kStride * kStride),
        size_(kernel::ceil_div(cloud.end - origin_, kBuckets * kStride) * kStride) {}

  [[nodiscard]] __device__ Span span(int bucket) const {
    const int begin = kernel::lesser(origin_ + bucket * size_, cloud_.end);
    return {kernel::greater(begin, cloud_.begin), kernel::lesser(begin + size_, cloud_.end)};
  }

 private:
  Span cloud_;
  int origin_;
  int size_;
};

// A lane's share of one stride of a bucket.
template <class T>
struct Stride {
  Point<T> points[kPointsPerLane];
  Rank<T> ranks[kPointsPerLane];

  __device__ __forceinline__ void load(const Tree<T>& tree, const Rank<T>* stored, Span bucket,
                                       int first, bool is_new) {
#pragma unroll
    for (int i = 0; i < kPointsPerLane; ++i) {
      const int position = first + i * kWarpSize + thread_in_warp();
      points[i] = fetch(tree.points + kernel::lesser(position, bucket.end - 1));
      ranks[i] = kTaken;
      if (position < bucket.end) {
        ranks[i] = is_new ? first_rank(points[i].at) : stored[position];
      }
    }
  }
};

// A whole warp applies a visit's picks to its bucket, and writes the bucket's summary.
template <class T>
__device__ __forceinline__ void update_bucket(Board<T>& board, const Tree<T>& tree, Rank<T>* stored,
                                              Span bucket, Visit visit, bool is_new) {
  Summary<T>& summary = board.buckets[visit.bucket];
  const int taken = visit.loses_farthest ? summary.farthest.row : -1;
  Stride<T> stride;
  Ranked<T> best{kTaken, kHighest<int>};
  Xyz<T> best_at{};
  for (int first = bucket.begin; first < bucket.end; first += kStride) {
    stride.load(tree, stored, bucket, first, is_new);
    for (uint32_t left = visit.picks; left != 0; left &= left - 1) {
      const Xyz<T> picked = board.picks[__ffs(static_cast<int>(left)) - 1].at;
#pragma unroll
      for (int i = 0; i < kPointsPerLane; ++i) {
        stride.ranks[i] =
            kernel::lesser(stride.ranks[i], rank_of(squared_distance(stride.points[i].at, picked)));
      }
    }
#pragma unroll
    for (int i = 0; i < kPointsPerLane; ++i) {
      stride.ranks[i] = stride.points[i].row == taken ? kTaken : stride.ranks[i];
      if (const int position = first + i * kWarpSize + thread_in_warp(); position < bucket.end) {
        stored[position] = stride.ranks[i];
      }
      if (const Ranked<T> own{stride.ranks[i], stride.points[i].row}; own.is_farther_than(best)) {
        best = own;
        best_at = stride.points[i].at;
      }
    }
  }

  const Ranked<T> farthest = best.farthest_in_warp();
  const int owner = first_lane_with(best.row == farthest.row && best.rank == farthest.rank);
  const Xyz<T> at{__shfl_sync(kWholeWarp, best_at.x, owner),
                  __shfl_sync(kWholeWarp, best_at.y, owner),
                  __shfl_sync(kWholeWarp, best_at.z, owner)};
  Rank<T> second = kTaken;
  Rank<T> after = kTaken;
  for (int first = bucket.begin; first < bucket.end; first += kStride) {
    if (bucket.size() > kStride) {
      stride.load(tree, stored, bucket, first, false);
    }
#pragma unroll
    for (int i = 0; i < kPointsPerLane; ++i) {
      const Rank<T> rank = stride.points[i].row == farthest.row ? kTaken : stride.ranks[i];
      second = kernel::greater(second, rank);
      after = kernel::greater(
          after, kernel::lesser(rank, rank_of(squared_distance(stride.points[i].at, at))));
    }
  }
  second = warp_max(second);
  after = warp_max(after);
  __syncwarp();
  if (thread_in_warp() == 0) {
    summary = {{at, farthest.row}, farthest.rank, second, after};
  }
}

// `own` is the farthest point of the thread's bucket.
template <class T>
__device__ __forceinline__ void nominate(Board<T>& board, int bucket, Ranked<T> own) {
#pragma unroll
  for (int i = 0; i < kNomineesPerWarp; ++i) {
    const Ranked<T> best = own.farthest_in_warp();
    if (thread_in_warp() == first_lane_with(own.row == best.row && own.rank == best.rank)) {
      board.nominees[i * kWarpSize + warp_in_block()] = board.buckets[bucket];
      own = {kTaken - 1, kHighest<int>};
    }
  }
  const Rank<T> left_out = warp_max(own.rank);
  if (thread_in_warp() == 0) {
    board.best_left_out[warp_in_block()] = left_out;
  }
}

// A nominee that has been picked, or come closer to a pick, no longer speaks for its bucket. It
// stays as a bound on the bucket, with a row that wins ties, and ends the round if it comes first.
template <class T>
__device__ __forceinline__ void pick_among_nominees(Board<T>& board, int most) {
  constexpr int kOnlyABound = -1;
  const Rank<T> left_out = warp_max(board.best_left_out[thread_in_warp()]);
  Summary<T> nominees[kNomineesPerWarp];
#pragma unroll
  for (int i = 0; i < kNomineesPerWarp; ++i) {
    nominees[i] = board.nominees[i * kWarpSize + thread_in_warp()];
  }
  int count = 0;
  for (; count < most; ++count) {
    Ranked<T> own{nominees[0].rank, nominees[0].farthest.row};
    Xyz<T> own_at = nominees[0].farthest.at;
#pragma unroll
    for (int i = 1; i < kNomineesPerWarp; ++i) {
      if (const Ranked<T> other{nominees[i].rank, nominees[i].farthest.row};
          other.is_farther_than(own)) {
        own = other;
        own_at = nominees[i].farthest.at;
      }
    }
    // Ties are rare, and the second reduction is on the critical path.
    const Rank<T> rank = warp_max(own.rank);
    unsigned leaders = __ballot_sync(kWholeWarp, own.rank == rank);
    if ((leaders & (leaders - 1)) != 0) {
      leaders =
          __ballot_sync(kWholeWarp, own.row == own.lowest_row_at(rank).row && own.rank == rank);
    }
    const int owner = __ffs(static_cast<int>(leaders)) - 1;
    const Point<T> pick{
        {__shfl_sync(kWholeWarp, own_at.x, owner), __shfl_sync(kWholeWarp, own_at.y, owner),
         __shfl_sync(kWholeWarp, own_at.z, owner)},
        __shfl_sync(kWholeWarp, own.row, owner)};
    if (count > 0 && (rank <= left_out || pick.row == kOnlyABound)) {
      break;
    }
    if (thread_in_warp() == 0) {
      board.picks[count] = pick;
    }
#pragma unroll
    for (Summary<T>& nominee : nominees) {
      const Rank<T> distance = rank_of(squared_distance(nominee.farthest.at, pick.at));
      if (nominee.farthest.row == pick.row) {
        nominee.rank = nominee.second = nominee.after;
        nominee.farthest.row = kOnlyABound;
      } else if (distance < nominee.rank) {
        nominee.rank = kernel::greater(distance, nominee.second);
        nominee.farthest.row = kOnlyABound;
      }
    }
  }
  if (thread_in_warp() == 0) {
    board.pick_count = count;
    board.visit_count = 0;
  }
}

// Leaves clouds of up to `done_size` points alone. `stored` holds the rank at each position.
template <class T>
__global__ void __launch_bounds__(kBuckets)
    sample_in_rounds(const SampleParams params, const Tree<T> tree, Rank<T>* stored, int done_size,
                     const kernel::FaultSink faults) {
  Board<T>& board = *kernel::cuda::dynamic_shared<Board<T>>();
  const SampleJob job(params, static_cast<int>(blockIdx.x), faults);
  if (job.points.size() <= done_size) {
    return;
  }
  job.write_spare_slots(thread_in_block(), kBuckets);
  if (job.picks == 0) {
    return;
  }

  // Neighbouring buckets go to different warps, which spreads the nominees.
  const Buckets buckets(job.points);
  const int slot = thread_in_block();
  const auto bucket_at = [&](int i) {
    return buckets.span(i % kWarpSize * kWarpSize + i / kWarpSize);
  };
  const Span own = bucket_at(slot);
  Box<T> box = Box<T>::empty();
  for (int leaf = own.begin / kLeafSize; own.size() > 0 && leaf * kLeafSize < own.end; ++leaf) {
    box.include(fetch(tree.leaves + leaf));
  }
  Ranked<T> farthest{kTaken, own.size() > 0 ? job.start : kHighest<int>};
  board.buckets[slot] = {{{}, farthest.row}, kTaken, kTaken, kTaken};
  if (slot == 0) {
    board.picks[0] = {static_cast<const Xyz<T>*>(params.xyz)[job.start], job.start};
    board.pick_count = 1;
    board.visit_count = 0;
  }

  for (int done = 0;;) {
    __syncthreads();
    const int count = board.pick_count;
    if (slot < count) {
      job.write(done + slot, board.picks[slot].row);
    }
    const bool is_new = done == 0;
    done += count;
    if (done == job.picks) {
      return;
    }

    Visit visit{0, static_cast<int16_t>(slot), false};
#pragma unroll 4
    for (int i = 0; i < count; ++i) {
      const Point<T> pick = board.picks[i];
      visit.picks |= box.rank_from(pick.at) < farthest.rank ? 1U << i : 0;
      visit.loses_farthest |= pick.row == farthest.row;
    }
    visit.picks = is_new ? 1 : visit.picks;
    if (own.size() > 0 && (visit.picks != 0 || visit.loses_farthest)) {
      board.visits[atomicAdd(&board.visit_count, 1)] = visit;
    }
    __syncthreads();

    for (int i = warp_in_block(); i < board.visit_count; i += kWarpSize) {
      const Visit next = board.visits[i];
      update_bucket(board, tree, stored, bucket_at(next.bucket), next, is_new);
    }
    __syncthreads();

    farthest = {board.buckets[slot].rank, board.buckets[slot].farthest.row};
    nominate(board, slot, farthest);
    __syncthreads();

    if (warp_in_block() == 0) {
      pick_among_nominees(board, kernel::lesser(kPicksPerRound, job.picks - done));
    }
  }
}

}  // namespace offgrid::points::cuda
