// Farthest point sampling of a large cloud, many picks at a time. A cloud has a cluster of blocks,
// or just one, and is cut into buckets of points that lie together on the tree's curve. Some of
// each block's threads own a bucket each. In a round:
//
//   1. every owner tests its bucket's box against the last picks;
//   2. all warps update the buckets that a pick can reach, and find the farthest point of each;
//   3. every warp of owners sends its best buckets to all blocks, as nominees;
//   4. every block picks the same nominees: those that no other point could come before.
#pragma once

#include "core/kernel/cuda/cluster.cuh"
#include "points/cuda/tree.cuh"
#include "points/rules.h"

namespace offgrid::points::cuda {

using kernel::cuda::AllGather;
using kernel::cuda::Cluster;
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
constexpr int kStride = kPointsPerLane * kWarpSize;
constexpr int kNomineesPerWarp = 2;
constexpr int kNominees = kNomineesPerWarp * kWarpSize;
constexpr int kLanesPerNominee = 8;
constexpr int kFewestThreads = kNominees * kLanesPerNominee;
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
struct Ballot {
  Summary<T> nominees[kNominees];
  Rank<T> best_left_out[kWarpSize];
};

template <class T>
struct Board {
  Summary<T> buckets[kBuckets];
  Visit visits[kBuckets];
  AllGather<Ballot<T>> ballots[2];  // other blocks may be a round ahead
  Rank<T> bounds[kNominees];
  bool is_lowered[kNominees];
  Point<T> picks[kPicksPerRound];
  int visit_count;
};

// Buckets are made of whole leaves. Neighbours go to different warps and blocks, which spreads both
// the visits and the nominees.
class Buckets {
 public:
  __device__ Buckets(Span cloud, const Cluster& cluster)
      : cloud_(cloud), origin_(cloud.begin / kLeafSize * kLeafSize), cluster_(cluster) {
    // A lone block is short of instruction slots, so it fills every stride.
    const int unit = cluster.size > 1 ? kLeafSize : kStride;
    size_ = kernel::ceil_div(cloud.end - origin_, kBuckets * unit) * unit;
  }

  // Among all the cluster's warps of owners.
  [[nodiscard]] __device__ int warp_of(int owner) const {
    return owner / kWarpSize * cluster_.size + cluster_.rank;
  }

  [[nodiscard]] __device__ Span span(int owner) const {
    const int bucket = owner % kWarpSize * kWarpSize + warp_of(owner);
    const int begin = kernel::lesser(origin_ + bucket * size_, cloud_.end);
    return {kernel::greater(begin, cloud_.begin), kernel::lesser(begin + size_, cloud_.end)};
  }

 private:
  Span cloud_;
  int origin_;
  int size_;
  Cluster cluster_;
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

// Which of the last `count` picks can change the calling thread's bucket.
template <class T>
__device__ __forceinline__ Visit plan_visit(const Board<T>& board, int count, const Box<T>& box,
                                            Ranked<T> farthest, bool is_new) {
  Visit visit{is_new ? 1U : 0, static_cast<int16_t>(thread_in_block()), false};
#pragma unroll 4
  for (int i = 0; i < count; ++i) {
    const Point<T> pick = board.picks[i];
    visit.picks |= box.rank_from(pick.at) < farthest.rank ? 1U << i : 0;
    visit.loses_farthest |= pick.row == farthest.row;
  }
  return visit;
}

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
      const Xyz<T> picked = board.picks[kernel::cuda::lowest_bit(left)].at;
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

// `own` is the farthest point of the thread's bucket. A lane writes to the block of its number.
template <class T>
__device__ __forceinline__ void nominate(const Board<T>& board, AllGather<Ballot<T>>& ballot,
                                         const Cluster& cluster, int warp, Ranked<T> own) {
  const bool writes = thread_in_warp() < cluster.size;
#pragma unroll
  for (int i = 0; i < kNomineesPerWarp; ++i) {
    const Ranked<T> best = own.farthest_in_warp();
    const int lane = first_lane_with(own.row == best.row && own.rank == best.rank);
    if (writes) {
      ballot.send(cluster, thread_in_warp(), ballot.value.nominees[i * kWarpSize + warp],
                  board.buckets[warp_in_block() * kWarpSize + lane]);
    }
    own = lane == thread_in_warp() ? Ranked<T>{kTaken - 1, kHighest<int>} : own;
  }
  const Rank<T> left_out = warp_max(own.rank);
  if (writes) {
    ballot.send(cluster, thread_in_warp(), ballot.value.best_left_out[warp], left_out);
  }
}

// Picking one at a time would take the nominees from the farthest down, skip those that an earlier
// pick has lowered, and stop where some bucket's other points might come first. All of that can be
// read off the pairs of nominees at once. A team of lanes owns a nominee. Returns how many it
// picks, which is 0 once only duplicates of picks and holes are left.
template <class T>
__device__ __forceinline__ int elect(Board<T>& board, const Ballot<T>& ballot, int most) {
  constexpr int kPairs = kNominees / kLanesPerNominee;
  const bool has_nominee = thread_in_block() < kFewestThreads;
  const int number = thread_in_block() / kLanesPerNominee % kNominees;
  const int lane = thread_in_block() % kLanesPerNominee;
  const auto over_team = [](auto value, const auto& join) {
    for (int step = 1; step < kLanesPerNominee; step *= 2) {
      value = join(value, __shfl_xor_sync(kWholeWarp, value, step));
    }
    return value;
  };
  const Summary<T> own = ballot.nominees[number];
  constexpr Rank<T> kNotBefore = -1;
  Rank<T> distances[kPairs]{};
  bool is_lowered = false;
  if (has_nominee) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const Summary<T>& other = ballot.nominees[i * kLanesPerNominee + lane];
      const bool is_before =
          Ranked<T>{other.rank, other.farthest.row}.is_farther_than({own.rank, own.farthest.row});
      const Rank<T> distance = rank_of(squared_distance(own.farthest.at, other.farthest.at));
      distances[i] = is_before ? distance : kNotBefore;
      is_lowered |= is_before && distance < own.rank;
    }
    const unsigned team = ((1U << kLanesPerNominee) - 1) << (thread_in_warp() - lane);
    is_lowered = (lanes_with(is_lowered) & team) != 0;
    if (lane == 0) {
      board.is_lowered[number] = is_lowered;
    }
  }
  __syncthreads();

  int place = 0;
  if (has_nominee) {
    Rank<T> rank = own.rank;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (distances[i] != kNotBefore && !board.is_lowered[i * kLanesPerNominee + lane]) {
        rank = kernel::lesser(rank, distances[i]);
        ++place;
      }
    }
    rank = over_team(rank, [](Rank<T> a, Rank<T> b) { return kernel::lesser(a, b); });
    place = over_team(place, [](int a, int b) { return a + b; });
    if (lane == 0) {
      board.bounds[number] = is_lowered ? kernel::greater(rank, own.second) : own.after;
    }
  }
  __syncthreads();

  Rank<T> bound = ballot.best_left_out[thread_in_warp()];
#pragma unroll
  for (int i = 0; i < kNomineesPerWarp; ++i) {
    bound = kernel::greater(bound, board.bounds[i * kWarpSize + thread_in_warp()]);
  }
  bound = warp_max(bound);
  const bool is_picked = has_nominee && lane == 0 && !is_lowered && place < most && own.rank > 0 &&
                         (place == 0 || own.rank > bound);
  if (is_picked) {
    board.picks[place] = own.farthest;
  }
  return __syncthreads_count(static_cast<int>(is_picked));
}

// Leaves clouds of up to `done_size` points alone. `stored` holds the rank at each position.
// `filled` gets the number of each cloud's slots that were written.
template <class T>
__global__ void __launch_bounds__(kBuckets)
    sample_in_rounds(const SampleParams params, const Tree<T> tree, Rank<T>* stored, int done_size,
                     int* filled, const kernel::FaultSink faults) {
  Board<T>& board = *kernel::cuda::dynamic_shared<Board<T>>();
  const Cluster cluster;
  const SampleJob job(params, static_cast<int>(blockIdx.x) / cluster.size, faults);
  const int thread = thread_in_block();
  if (job.points.size() <= done_size) {
    return;
  }
  if (cluster.rank == 0) {
    job.write_spare_slots(thread, static_cast<int>(blockDim.x));
  }
  if (job.picks == 0) {
    return;
  }

  const Buckets buckets(job.points, cluster);
  const bool is_owner = thread * cluster.size < kBuckets;
  const Span own = is_owner ? buckets.span(thread) : Span{0, 0};
  Box<T> box = Box<T>::empty();
  for (int leaf = own.begin / kLeafSize; own.size() > 0 && leaf * kLeafSize < own.end; ++leaf) {
    box.include(fetch(tree.leaves + leaf));
  }
  Ranked<T> farthest{kTaken, own.size() > 0 ? job.start : kHighest<int>};
  board.buckets[thread] = {{{}, farthest.row}, kTaken, kTaken, kTaken};
  if (thread == 0) {
    board.picks[0] = {static_cast<const Xyz<T>*>(params.xyz)[job.start], job.start};
    board.visit_count = 0;
    board.ballots[0].prepare(cluster);
    board.ballots[1].prepare(cluster);
  }
  cluster.synchronize();

  for (int round = 0, done = 0, count = 1;; ++round) {
    if (thread < count && cluster.rank == 0) {
      job.write(done + thread, board.picks[thread].row);
    }
    done += count;
    if (count == 0 || done == job.picks) {
      if (thread == 0 && cluster.rank == 0) {
        filled[blockIdx.x / cluster.size] = done;
      }
      return;
    }

    if (own.size() > 0) {
      const Visit visit = plan_visit(board, count, box, farthest, round == 0);
      if (visit.picks != 0 || visit.loses_farthest) {
        board.visits[atomicAdd(&board.visit_count, 1)] = visit;
      }
    }
    __syncthreads();

    for (int i = warp_in_block(); i < board.visit_count; i += kernel::cuda::warps_in_block()) {
      const Visit next = board.visits[i];
      update_bucket(board, tree, stored, buckets.span(next.bucket), next, round == 0);
    }
    __syncthreads();

    AllGather<Ballot<T>>& ballot = board.ballots[round % 2];
    if (is_owner) {
      farthest = {board.buckets[thread].rank, board.buckets[thread].farthest.row};
      nominate(board, ballot, cluster, buckets.warp_of(thread), farthest);
    }
    if (thread == 0) {
      board.visit_count = 0;
    }
    ballot.wait(cluster, round / 2);
    count = elect(board, ballot.value, kernel::lesser(kPicksPerRound, job.picks - done));
  }
}

}  // namespace offgrid::points::cuda
