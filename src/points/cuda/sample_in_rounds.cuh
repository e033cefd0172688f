// Farthest point sampling of a large cloud, many picks at a time. A point's rank is its least
// squared distance to the picks so far, as an integer that sorts alike. A pick's own is 0.
//
// A cloud has a cluster of blocks, or just one, and is cut into buckets of points that lie together
// on the BVH's curve. Some of each block's threads own a bucket each. In a round:
//
//   1. every owner tests its bucket's box against the last picks;
//   2. all warps update the buckets that a pick can reach, and find the farthest point of each;
//   3. every warp of owners sends its best buckets to all blocks, as candidates;
//   4. every block picks the same candidates: those that no other point could come before.
//
// docs/kernels.md proves that these are the picks of the plain algorithm.
#pragma once

#include "core/kernel/cuda/cluster.cuh"
#include "points/rules.h"
#include "spatial/cuda/bvh.cuh"

namespace offgrid::points::cuda {

using namespace spatial;
using namespace spatial::cuda;

using kernel::cuda::AllGather;
using kernel::cuda::Cluster;
using kernel::cuda::lane_id;
using kernel::cuda::thread_in_block;
using kernel::cuda::warp_id;

// Ranks below every distance, which are never picked.
constexpr int kNotFinite = -1;
constexpr int kNoPoint = -2;      // beyond the end of a bucket
constexpr int kAlreadySent = -3;  // below even an empty bucket

template <class T>
__device__ __forceinline__ Rank<T> first_rank(const Xyz<T>& p) {
  return p.is_finite() ? infinite_rank<T>() : kNotFinite;
}

constexpr int kBuckets = kWarpSize * kWarpSize;
constexpr int kPointsPerLane = 4;
constexpr int kChunkSize = kPointsPerLane * kWarpSize;
constexpr int kCandidatesPerWarp = 2;
constexpr int kCandidates = kCandidatesPerWarp * kWarpSize;
constexpr int kLanesPerCandidate = 8;
constexpr int kMinThreads = kCandidates * kLanesPerCandidate;
constexpr int kPicksPerRound = 32;  // the bits of Visit::picks

template <class T>
struct Summary {
  Point<T> farthest;
  Rank<T> rank;
  Rank<T> second;  // the highest rank of the bucket's other points
  Rank<T> after;   // the same, once `farthest` has been picked
};

// A bucket that must be updated.
struct alignas(8) Visit {
  uint32_t picks;  // a bit for each of the last round's picks that can reach it
  int owner;       // the thread that owns it
};

template <class T>
struct Candidates {
  Summary<T> buckets[kCandidates];
  Rank<T> best_left_out[kWarpSize];
};

template <class T>
struct SharedStorage {
  Summary<T> buckets[kBuckets];  // by owner
  Visit visits[kBuckets];
  AllGather<Candidates<T>> exchanges[2];  // other blocks may be a round ahead
  Rank<T> bounds[kCandidates];
  bool is_lowered[kCandidates];
  Point<T> picks[kPicksPerRound];
  int visit_count;
};

// Buckets are made of whole leaves. Neighbours go to different warps and blocks, which spreads both
// the visits and the candidates.
class Buckets {
 public:
  __device__ Buckets(Span cloud, const Cluster& cluster)
      : cloud_(cloud), origin_(cloud.begin / kLeafSize * kLeafSize), cluster_(cluster) {
    // A lone block is short of instruction slots, so it fills every chunk.
    const int unit = cluster.size > 1 ? kLeafSize : kChunkSize;
    size_ = kernel::ceil_div(cloud.end - origin_, kBuckets * unit) * unit;
  }

  // Among all the cluster's warps of owners.
  [[nodiscard]] __device__ int warp_of(int owner) const {
    return owner / kWarpSize * cluster_.size + cluster_.block_rank;
  }

  [[nodiscard]] __device__ Span span(int owner) const {
    const int bucket = owner % kWarpSize * kWarpSize + warp_of(owner);
    const int begin = kernel::min(origin_ + bucket * size_, cloud_.end);
    return {kernel::max(begin, cloud_.begin), kernel::min(begin + size_, cloud_.end)};
  }

 private:
  Span cloud_;
  int origin_;
  int size_;
  Cluster cluster_;
};

// A lane's share of one chunk of a bucket.
template <class T>
struct Chunk {
  Point<T> points[kPointsPerLane];
  Rank<T> ranks[kPointsPerLane];

  __device__ __forceinline__ void load(const Bvh<T>& bvh, const Rank<T>* stored, Span bucket,
                                       int first, bool is_first_round) {
#pragma unroll
    for (int i = 0; i < kPointsPerLane; ++i) {
      const int position = first + i * kWarpSize + lane_id();
      points[i] = fetch(bvh.points + kernel::min(position, bucket.end - 1));
      ranks[i] = kNoPoint;
      if (position < bucket.end) {
        ranks[i] = is_first_round ? first_rank(points[i].at) : stored[position];
      }
    }
  }
};

// Which of the last `count` picks can change the calling thread's bucket. The first round visits
// every bucket, to give it ranks and a summary.
template <class T>
__device__ __forceinline__ Visit plan_visit(const SharedStorage<T>& shared, int count,
                                            const Aabb<T>& box, Ranked<T> farthest,
                                            bool is_first_round) {
  Visit visit{is_first_round ? 1U : 0, thread_in_block()};
#pragma unroll 4
  for (int i = 0; i < count; ++i) {
    visit.picks |= box.rank_from(shared.picks[i].at) < farthest.rank ? 1U << i : 0;
  }
  return visit;
}

// A whole warp applies a visit's picks to its bucket, and writes the bucket's summary.
template <class T>
__device__ __forceinline__ void update_bucket(SharedStorage<T>& shared, const Bvh<T>& bvh,
                                              Rank<T>* stored, Span bucket, Visit visit,
                                              bool is_first_round) {
  Summary<T>& summary = shared.buckets[visit.owner];
  Chunk<T> chunk;
  Ranked<T> best{kNoPoint, kHighest<int>};
  Xyz<T> best_at{};
  for (int first = bucket.begin; first < bucket.end; first += kChunkSize) {
    chunk.load(bvh, stored, bucket, first, is_first_round);
    for (uint32_t left = visit.picks; left != 0; left &= left - 1) {
      const Xyz<T> picked = shared.picks[kernel::cuda::lowest_bit(left)].at;
#pragma unroll
      for (int i = 0; i < kPointsPerLane; ++i) {
        chunk.ranks[i] =
            kernel::min(chunk.ranks[i], rank_of(squared_distance(chunk.points[i].at, picked)));
      }
    }
#pragma unroll
    for (int i = 0; i < kPointsPerLane; ++i) {
      if (const int position = first + i * kWarpSize + lane_id(); position < bucket.end) {
        stored[position] = chunk.ranks[i];
      }
      if (const Ranked<T> own{chunk.ranks[i], chunk.points[i].row}; own.is_farther_than(best)) {
        best = own;
        best_at = chunk.points[i].at;
      }
    }
  }

  // The farthest point, and then a second look at the others for `second` and `after`.
  const Ranked<T> farthest = best.farthest_in_warp();
  const int holder = first_lane_with(best.row == farthest.row && best.rank == farthest.rank);
  const Xyz<T> at{__shfl_sync(kWholeWarp, best_at.x, holder),
                  __shfl_sync(kWholeWarp, best_at.y, holder),
                  __shfl_sync(kWholeWarp, best_at.z, holder)};
  Rank<T> second = kNoPoint;
  Rank<T> after = kNoPoint;
  for (int first = bucket.begin; first < bucket.end; first += kChunkSize) {
    if (bucket.size() > kChunkSize) {
      chunk.load(bvh, stored, bucket, first, false);
    }
#pragma unroll
    for (int i = 0; i < kPointsPerLane; ++i) {
      const Rank<T> rank = chunk.points[i].row == farthest.row ? kNoPoint : chunk.ranks[i];
      second = kernel::max(second, rank);
      after =
          kernel::max(after, kernel::min(rank, rank_of(squared_distance(chunk.points[i].at, at))));
    }
  }
  second = warp_max(second);
  after = warp_max(after);
  __syncwarp();
  if (lane_id() == 0) {
    summary = {{at, farthest.row}, farthest.rank, second, after};
  }
}

// `own` is the farthest point of the thread's bucket. A lane writes to the block of its number.
template <class T>
__device__ __forceinline__ void send_candidates(const SharedStorage<T>& shared,
                                                AllGather<Candidates<T>>& exchange,
                                                const Cluster& cluster, int warp, Ranked<T> own) {
  const bool writes = lane_id() < cluster.size;
#pragma unroll
  for (int i = 0; i < kCandidatesPerWarp; ++i) {
    const Ranked<T> best = own.farthest_in_warp();
    const int lane = first_lane_with(own.row == best.row && own.rank == best.rank);
    if (writes) {
      exchange.send(cluster, lane_id(), exchange.value.buckets[i * kWarpSize + warp],
                    shared.buckets[warp_id() * kWarpSize + lane]);
    }
    own = lane == lane_id() ? Ranked<T>{kAlreadySent, kHighest<int>} : own;
  }
  const Rank<T> left_out = warp_max(own.rank);
  if (writes) {
    exchange.send(cluster, lane_id(), exchange.value.best_left_out[warp], left_out);
  }
}

// Finds the candidates that the plain algorithm is sure to pick next, from all pairs of candidates
// at once. A team of lanes owns a candidate, and each of its lanes looks at a few of the others.
// Returns how many it picks, which is 0 once only duplicates of picks and holes are left.
template <class T>
__device__ __forceinline__ int select_batch(SharedStorage<T>& shared,
                                            const Candidates<T>& candidates, int most) {
  constexpr int kPairs = kCandidates / kLanesPerCandidate;
  const bool has_candidate = thread_in_block() < kMinThreads;
  const int number = thread_in_block() / kLanesPerCandidate % kCandidates;
  const int lane = thread_in_block() % kLanesPerCandidate;
  const auto over_team = [](auto value, const auto& join) {
    for (int step = 1; step < kLanesPerCandidate; step *= 2) {
      value = join(value, __shfl_xor_sync(kWholeWarp, value, step));
    }
    return value;
  };
  const Summary<T> own = candidates.buckets[number];

  // A candidate is lowered if one that comes before it is nearer to it than its rank.
  constexpr Rank<T> kNotBefore = -1;
  Rank<T> distances[kPairs]{};
  bool is_lowered = false;
  if (has_candidate) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const Summary<T>& other = candidates.buckets[i * kLanesPerCandidate + lane];
      const bool is_before =
          Ranked<T>{other.rank, other.farthest.row}.is_farther_than({own.rank, own.farthest.row});
      const Rank<T> distance = rank_of(squared_distance(own.farthest.at, other.farthest.at));
      distances[i] = is_before ? distance : kNotBefore;
      is_lowered |= is_before && distance < own.rank;
    }
    const unsigned team = ((1U << kLanesPerCandidate) - 1) << (lane_id() - lane);
    is_lowered = (ballot(is_lowered) & team) != 0;
    if (lane == 0) {
      shared.is_lowered[number] = is_lowered;
    }
  }
  __syncthreads();

  // Of the candidates before it, those that are not lowered give it its place among the picks and
  // its rank after them. From that comes a bound on what its bucket will have left.
  int place = 0;
  if (has_candidate) {
    Rank<T> rank = own.rank;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (distances[i] != kNotBefore && !shared.is_lowered[i * kLanesPerCandidate + lane]) {
        rank = kernel::min(rank, distances[i]);
        ++place;
      }
    }
    rank = over_team(rank, [](Rank<T> a, Rank<T> b) { return kernel::min(a, b); });
    place = over_team(place, [](int a, int b) { return a + b; });
    if (lane == 0) {
      shared.bounds[number] = is_lowered ? kernel::max(rank, own.second) : own.after;
    }
  }
  __syncthreads();

  // A candidate is picked if it lies above all that can be left in any bucket.
  Rank<T> bound = candidates.best_left_out[lane_id()];
#pragma unroll
  for (int i = 0; i < kCandidatesPerWarp; ++i) {
    bound = kernel::max(bound, shared.bounds[i * kWarpSize + lane_id()]);
  }
  bound = warp_max(bound);
  const bool is_picked = has_candidate && lane == 0 && !is_lowered && place < most &&
                         own.rank > 0 && (place == 0 || own.rank > bound);
  if (is_picked) {
    shared.picks[place] = own.farthest;
  }
  return __syncthreads_count(static_cast<int>(is_picked));
}

// Leaves clouds of up to `done_size` points alone. `stored` holds the rank at each position.
// `filled` gets the number of each cloud's slots that were written.
template <class T>
__global__ void __launch_bounds__(kBuckets)
    sample_in_rounds(const SampleParams params, const Bvh<T> bvh, Rank<T>* stored, int done_size,
                     int* filled, const kernel::FaultSink faults) {
  SharedStorage<T>& shared = *kernel::cuda::dynamic_shared<SharedStorage<T>>();
  const Cluster cluster;
  const SampleJob job(params, static_cast<int>(blockIdx.x) / cluster.size, faults);
  const int thread = thread_in_block();
  if (job.points.size() <= done_size) {
    return;
  }
  if (cluster.block_rank == 0) {
    job.write_spare_slots(thread, static_cast<int>(blockDim.x));
  }
  if (job.picks == 0) {
    return;
  }

  const Buckets buckets(job.points, cluster);
  const bool is_owner = thread * cluster.size < kBuckets;
  const Span own = is_owner ? buckets.span(thread) : Span{0, 0};
  Aabb<T> box = Aabb<T>::empty();
  for (int leaf = own.begin / kLeafSize; own.size() > 0 && leaf * kLeafSize < own.end; ++leaf) {
    box.include(fetch(bvh.leaves + leaf));
  }
  Ranked<T> farthest{kNoPoint, kHighest<int>};
  shared.buckets[thread] = {{{}, farthest.row}, kNoPoint, kNoPoint, kNoPoint};
  if (thread == 0) {
    shared.picks[0] = {static_cast<const Xyz<T>*>(params.xyz)[job.start], job.start};
    shared.visit_count = 0;
    shared.exchanges[0].prepare(cluster);
    shared.exchanges[1].prepare(cluster);
  }
  cluster.synchronize();

  for (int round = 0, done = 0, count = 1;; ++round) {
    if (thread < count && cluster.block_rank == 0) {
      job.write(done + thread, shared.picks[thread].row);
    }
    done += count;
    if (count == 0 || done == job.picks) {
      if (thread == 0 && cluster.block_rank == 0) {
        filled[blockIdx.x / cluster.size] = done;
      }
      return;
    }

    // Step 1. The order of the visits varies, and changes no result.
    if (own.size() > 0) {
      const Visit visit = plan_visit(shared, count, box, farthest, round == 0);
      if (visit.picks != 0) {
        shared.visits[atomicAdd(&shared.visit_count, 1)] = visit;
      }
    }
    __syncthreads();

    // Step 2.
    for (int i = warp_id(); i < shared.visit_count; i += kernel::cuda::warps_in_block()) {
      const Visit next = shared.visits[i];
      update_bucket(shared, bvh, stored, buckets.span(next.owner), next, round == 0);
    }
    __syncthreads();

    // Step 3.
    AllGather<Candidates<T>>& exchange = shared.exchanges[round % 2];
    if (is_owner) {
      farthest = {shared.buckets[thread].rank, shared.buckets[thread].farthest.row};
      send_candidates(shared, exchange, cluster, buckets.warp_of(thread), farthest);
    }
    if (thread == 0) {
      shared.visit_count = 0;
    }
    exchange.wait(cluster, round / 2);

    // Step 4.
    count = select_batch(shared, exchange.value, kernel::min(kPicksPerRound, job.picks - done));
  }
}

}  // namespace offgrid::points::cuda
