// Ball query and k nearest neighbours. A warp owns a centre, and keeps its best points so far in a
// list of warp_lists.cuh. For more slots it searches again, beyond the last point that it wrote.
#include <cstdint>

#include "points/cuda/few_nearest.cuh"
#include "points/cuda/warp_lists.cuh"
#include "spatial/cuda/traversal.cuh"

namespace offgrid::points {
namespace cuda {
namespace {

using kernel::ceil_div;
using kernel::cuda::launch;
using kernel::cuda::thread_in_grid;

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kBallsPerScan = 4;

// Takes the nearest box first, so that the reach shrinks early.
template <class T>
struct NearestSearch {
  using Integer = Rank<T>;
  static constexpr bool kIsByDistance = true;

  WarpTopK<T, true> list;

  static __device__ __forceinline__ Integer rank(const Aabb<T>& box, const Xyz<T>& centre) {
    return box.rank_from(centre);
  }

  // Rows matter only at the very edge of the reach, where there may be a million duplicates.
  [[nodiscard]] __device__ __forceinline__ int next(Integer rank, int first_row) const {
    const Integer nearest = warp_min(rank);
    if (nearest < list.last().rank) {
      return first_lane_with(rank == nearest);
    }
    if (nearest > list.last().rank) {
      return -1;
    }
    const int row = warp_min(rank == nearest ? first_row : kHighest<int>);
    return row < list.last().row ? first_lane_with(first_row == row) : -1;
  }

  __device__ __forceinline__ void offer(T squared, int row, bool is_in_cloud) {
    list.offer({rank_of(squared), row}, is_in_cloud);
  }
};

// Takes the boxes that meet the shell in order of their first rows, until the rest come too late.
template <class T, class List>
struct BallSearch {
  using Integer = int;
  static constexpr bool kIsByDistance = false;

  List list;
  Shell<T> shell;

  [[nodiscard]] __device__ __forceinline__ int rank(const Aabb<T>& box,
                                                    const Xyz<T>& centre) const {
    const Rank<T> nearest = box.rank_from(centre);
    const bool is_inside =
        shell.inner > 0 && nearest > 0 && box.farthest_from(centre) < shell.inner;
    return nearest < rank_of(shell.outer) && !is_inside ? box.first_row : kHighest<int>;
  }

  [[nodiscard]] __device__ __forceinline__ int next(int rank, int /*first_row*/) const {
    const int row = warp_min(rank);
    return row < list.last().row ? first_lane_with(rank == row) : -1;
  }

  __device__ __forceinline__ void offer(T squared, int row, bool is_in_cloud) {
    list.offer({0, row}, is_in_cloud && shell.holds(squared));
  }
};

template <class T>
struct Query {
  int id;
  Xyz<T> at;
  Span cloud;

  __device__ Query(const Search& search, int centre)
      : id(centre),
        at(static_cast<const Xyz<T>*>(search.new_xyz)[centre]),
        cloud(search.points.span(search.centres.cloud_of(centre))) {}
};

// Without a BVH it scans the cloud.
template <class T, bool kHasBvh, bool kHasTrunks = false>
__global__ void __launch_bounds__(kThreads)
    find_nearest(const NearestParams params, const Bvh<T> bvh) {
  const Search& search = params.search;
  const int64_t centre = thread_in_grid() / kWarpSize;
  if (centre >= search.centres.rows) {
    return;
  }
  const Query<T> query(search, static_cast<int>(centre));
  const int lane = lane_id();
  Ranked<T> floor{-1, 0};
  bool has_more = query.cloud.size() > 0 && query.at.is_finite();
  for (int first = 0; first < search.slots; first += kWarpSize) {
    const int length = min(kWarpSize, search.slots - first);
    NearestSearch<T> nearest{{floor, length}};
    const auto& list = nearest.list;
    if (kHasBvh && has_more) {
      walk<kHasTrunks>(bvh, query.cloud, query.at, nearest);
    } else if (has_more) {
      for (int base = query.cloud.begin; base < query.cloud.end; base += kWarpSize) {
        const int row = min(base + lane, query.cloud.end - 1);
        nearest.offer(squared_distance(static_cast<const Xyz<T>*>(search.xyz)[row], query.at), row,
                      row == base + lane);
      }
    }
    const int found = list.found();
    if (lane < length) {
      const T squared =
          lane < found ? kernel::cuda::bit_cast<T>(list.own().rank) : kernel::kInfinity<T>;
      write_neighbour(params, query.id, first + lane, query.cloud, squared, list.own().row);
    }
    has_more = found == length;
    floor = list.last();
  }
}

template <class T, bool kHasTrunks, bool kHasManySlots>
__global__ void __launch_bounds__(kThreads)
    find_balls(const BallParams params, const Shell<T> shell, const Bvh<T> bvh) {
  const Search& search = params.search;
  const int64_t centre = thread_in_grid() / kWarpSize;
  if (centre >= search.centres.rows) {
    return;
  }
  const Query<T> query(search, static_cast<int>(centre));
  const int lane = lane_id();
  int* slots = search.index + centre * search.slots;
  int hits = 0;
  int first_hit = 0;

  // A ball that covers much of its cloud fills sooner from the first points than from all its
  // leaves, so those are scanned for as long as hits keep coming.
  const int64_t points_per_hit = kernel::clamp(query.cloud.size() / 4096, 64, 256);
  int scanned = 0;
  for (;
       scanned < query.cloud.size() && hits < search.slots && scanned < 128 + hits * points_per_hit;
       scanned += kWarpSize) {
    const int point = min(scanned + lane, query.cloud.size() - 1);
    const T squared = squared_distance(
        static_cast<const Xyz<T>*>(search.xyz)[query.cloud.begin + point], query.at);
    const bool is_hit = point == scanned + lane && shell.holds(squared);
    const unsigned votes = ballot(is_hit);
    if (const int slot = hits + __popc(votes & ((1U << lane) - 1)); is_hit && slot < search.slots) {
      slots[slot] = point;
    }
    first_hit = hits == 0 ? scanned + kernel::cuda::lowest_bit(votes) : first_hit;
    hits = min(hits + __popc(votes), search.slots);
  }

  Ranked<T> floor{0, query.cloud.begin + scanned - 1};
  for (bool has_more = query.at.is_finite() && scanned < query.cloud.size();
       has_more && hits < search.slots;) {
    const auto take = [&](int found, int capacity, int first_row, int last_row) {
      first_hit = hits == 0 ? first_row - query.cloud.begin : first_hit;
      hits += found;
      has_more = found == capacity;
      floor.row = last_row;
    };
    if constexpr (kHasManySlots) {
      __shared__ WarpRowList::Waiting waiting[kWarps];
      BallSearch<T, WarpRowList> ball{{floor.row, min(WarpRowList::kCapacity, search.slots - hits),
                                       waiting[kernel::cuda::warp_id()]},
                                      shell};
      walk<kHasTrunks>(bvh, query.cloud, query.at, ball);
      const int found = ball.list.write(slots + hits, query.cloud.begin);
      take(found, WarpRowList::kCapacity, ball.list.first(), ball.list.last().row);
    } else {
      BallSearch<T, WarpTopK<T, false>> ball{{floor, min(kWarpSize, search.slots - hits)}, shell};
      walk<kHasTrunks>(bvh, query.cloud, query.at, ball);
      const auto& list = ball.list;
      const int found = list.found();
      if (lane < found) {
        slots[hits + lane] = list.own().row - query.cloud.begin;
      }
      take(found, kWarpSize, __shfl_sync(kWholeWarp, list.own().row, 0), list.last().row);
    }
  }
  finish_ball(params, query.id, hits, first_hit, lane, kWarpSize);
}

// Here a warp owns a few centres of one cloud, which share its loads. Of every 1024 points, each
// lane keeps the hits among 32 as bits, and writes them after those of the lanes before it.
template <class T>
__device__ __forceinline__ void scan_cloud(const BallParams& params, const Shell<T>& shell,
                                           Span cloud, Span centres) {
  constexpr T kNone = kernel::kNotANumber<T>;
  const Search& search = params.search;
  const int lane = lane_id();
  const Xyz<T>* xyz = static_cast<const Xyz<T>*>(search.xyz) + cloud.begin;
  int* slots = search.index + int64_t{centres.begin} * search.slots;
  Xyz<T> at[kBallsPerScan];
  int hits[kBallsPerScan];
#pragma unroll
  for (int i = 0; i < kBallsPerScan; ++i) {
    at[i] = static_cast<const Xyz<T>*>(search.new_xyz)[min(centres.begin + i, centres.end - 1)];
    hits[i] = i < centres.size() ? 0 : search.slots;
  }
  int fewest = 0;
  for (int base = 0; base < cloud.size() && fewest < search.slots; base += kBranchSize) {
    unsigned bits[kBallsPerScan]{};
    const int steps = min(ceil_div(cloud.size() - base, kWarpSize), kWarpSize);
#pragma unroll 4
    for (int step = 0; step < steps; ++step) {
      const int point = base + step * kWarpSize + lane;
      const Xyz<T> p = point < cloud.size() ? xyz[point] : Xyz<T>{kNone, kNone, kNone};
#pragma unroll
      for (int i = 0; i < kBallsPerScan; ++i) {
        const unsigned votes = ballot(shell.holds(squared_distance(p, at[i])));
        bits[i] = step == lane ? votes : bits[i];
      }
    }
    fewest = search.slots;
#pragma unroll
    for (int i = 0; i < kBallsPerScan; ++i) {
      const int own = __popc(bits[i]);
      const int through_lane = hits[i] + kernel::cuda::warp_prefix_sum(own);
      int slot = through_lane - own;
      for (unsigned left = bits[i]; left != 0 && slot < search.slots; left &= left - 1, ++slot) {
        slots[int64_t{i} * search.slots + slot] =
            base + lane * kWarpSize + kernel::cuda::lowest_bit(left);
      }
      hits[i] = min(__shfl_sync(kWholeWarp, through_lane, kWarpSize - 1), search.slots);
      fewest = min(fewest, hits[i]);
    }
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kBallsPerScan; ++i) {
    if (i < centres.size()) {
      const int first = hits[i] > 0 ? slots[int64_t{i} * search.slots] : 0;
      finish_ball(params, centres.begin + i, hits[i], first, lane, kWarpSize);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    scan_balls(const BallParams params, const Shell<T> shell) {
  const Clouds& centres = params.search.centres;
  int next = static_cast<int>(thread_in_grid() / kWarpSize) * kBallsPerScan;
  const int end = min(next + kBallsPerScan, centres.rows);
  while (next < end) {
    const int cloud = centres.cloud_of(next);
    const Span together{next, min(end, centres.span(cloud).end)};
    scan_cloud(params, shell, params.search.points.span(cloud), together);
    next = together.end;
  }
}

// Building a BVH takes as long as scanning some 30 million pairs, or one warp a cloud of
// `long_cloud` points.
bool tree_pays(const Search& search, int64_t long_cloud) {
  const int64_t mean = search.points.mean_size();
  return search.points.size_bound() > 32 * kBranchSize || mean > long_cloud ||
         (mean >= kBranchSize / 4 && mean * search.centres.rows > 30'000'000);
}

// find_few_nearest tests every leaf's box, and needs enough centres to fill the device.
bool has_many_centres_for_few_points(const Search& search) {
  return search.slots <= kFew && search.points.mean_size() <= 16 * kBranchSize &&
         search.centres.rows >= 32 * kFewThreads && search.centres.mean_size() >= kFewThreads;
}

template <class T>
Bvh<T> tree_for(const Search& search, const kernel::CudaContext& context) {
  return build_bvh(static_cast<const Xyz<T>*>(search.xyz), search.points, context);
}

}  // namespace
}  // namespace cuda

void run(const BallParams& params, const kernel::CudaContext& context) {
  using namespace cuda;
  const Search& search = params.search;
  visit_coordinates(search.is_double, [&](auto coordinate) {
    using T = decltype(coordinate);
    // Past this size the tree beats a scan to the end, which any ball that does not fill up needs.
    if (tree_pays(search, 12 * kBranchSize)) {
      const Bvh<T> bvh = with_trunks(tree_for<T>(search, context), search.points, context);
      const auto for_few =
          bvh.trunks != nullptr ? find_balls<T, true, false> : find_balls<T, false, false>;
      const auto for_many =
          bvh.trunks != nullptr ? find_balls<T, true, true> : find_balls<T, false, true>;
      launch(search.slots > kWarpSize ? for_many : for_few, ceil_div(search.centres.rows, kWarps),
             kThreads, context, params, Shell<T>(params), bvh);
    } else {
      launch(scan_balls<T>, ceil_div(search.centres.rows, kWarps * kBallsPerScan), kThreads,
             context, params, Shell<T>(params));
    }
  });
}

void run(const NearestParams& params, const kernel::CudaContext& context) {
  using namespace cuda;
  const Search& search = params.search;
  visit_coordinates(search.is_double, [&](auto coordinate) {
    using T = decltype(coordinate);
    const int blocks = ceil_div(search.centres.rows, kWarps);
    if (!tree_pays(search, 6 * kBranchSize)) {
      launch(find_nearest<T, false>, blocks, kThreads, context, params, Bvh<T>{});
    } else if (has_many_centres_for_few_points(search)) {
      launch(find_few_nearest<T>, ceil_div(search.centres.rows, kFewThreads),
             {kFewThreads, sizeof(StagedLeaves<T>)}, context, params, tree_for<T>(search, context));
    } else {
      const Bvh<T> bvh = with_trunks(tree_for<T>(search, context), search.points, context);
      launch(bvh.trunks != nullptr ? find_nearest<T, true, true> : find_nearest<T, true>, blocks,
             kThreads, context, params, bvh);
    }
  });
}

}  // namespace offgrid::points
