// Ball query and k nearest neighbours. A warp owns a centre, and keeps its best 32 points so far in
// order, one in each lane. For more slots it searches again, beyond the last point that it wrote.
#include <cstdint>

#include "points/cuda/few_nearest.cuh"

namespace offgrid::points {
namespace cuda {
namespace {

using kernel::ceil_div;
using kernel::lesser;
using kernel::cuda::launch;
using kernel::cuda::thread_in_grid;
using kernel::cuda::thread_in_warp;

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kBallsPerScan = 4;

// With kByDistance false, every rank is 0 and rows alone decide.
template <class T, bool kByDistance>
class Shortlist {
 public:
  // Takes the first `length` points after `floor`.
  __device__ Shortlist(Ranked<T> floor, int length)
      : floor_(floor), last_(nothing()), own_(nothing()), length_(length) {}

  // Each lane brings one point. The best goes in first, which shuts most of the others out.
  __device__ __forceinline__ void offer(Ranked<T> point, bool is_valid) {
    is_valid = is_valid && precedes(floor_, point) && precedes(point, last_);
    while (lanes_with(is_valid) != 0) {
      const Ranked<T> entry = is_valid ? point : nothing();
      const Ranked<T> best =
          kByDistance ? entry.nearest_in_warp() : Ranked<T>{0, warp_min(entry.row)};
      const Ranked<T> above = from_lane(thread_in_warp() - 1);
      if (precedes(best, own_)) {
        own_ = thread_in_warp() > 0 && precedes(best, above) ? above : best;
      }
      last_ = from_lane(length_ - 1);
      is_valid = is_valid && point.row != best.row && precedes(point, last_);
    }
  }

  [[nodiscard]] __device__ Ranked<T> own() const { return own_; }
  [[nodiscard]] __device__ Ranked<T> last() const { return last_; }
  [[nodiscard]] __device__ int found() const {
    return lesser(length_, __popc(lanes_with(own_.row != kHighest<int>)));
  }

 private:
  // It follows every point at a finite distance, and no other.
  static __device__ Ranked<T> nothing() {
    return {kByDistance ? infinite_rank<T>() - 1 : 0, kHighest<int>};
  }
  static __device__ __forceinline__ bool precedes(const Ranked<T>& a, const Ranked<T>& b) {
    return kByDistance ? a.is_nearer_than(b) : a.row < b.row;
  }
  [[nodiscard]] __device__ __forceinline__ Ranked<T> from_lane(int lane) const {
    return {kByDistance ? __shfl_sync(kWholeWarp, own_.rank, lane) : 0,
            __shfl_sync(kWholeWarp, own_.row, lane)};
  }

  Ranked<T> floor_;
  Ranked<T> last_;
  Ranked<T> own_;
  int length_;
};

// Each lane holds the rank of a box. Calls visit(lane) for those within reach(), nearest first.
template <class Integer, class Reach, class Visit>
__device__ __forceinline__ void visit_boxes(Integer rank, const Reach& reach, const Visit& visit) {
  for (Integer nearest = warp_min(rank); nearest <= reach(); nearest = warp_min(rank)) {
    const int lane = first_lane_with(rank == nearest);
    rank = lane == thread_in_warp() ? kHighest<Integer> : rank;
    visit(lane);
  }
}

// Calls offer(squared distance, row, is in the cloud) in every lane, for each leaf within reach().
// If the reach shrinks, it pays to start near the centre.
template <bool kShrinks, class T, class Reach, class Offer>
__device__ __forceinline__ void walk(const Tree<T>& tree, Span cloud, const Xyz<T>& centre,
                                     const Reach& reach, const Offer& offer) {
  const int lane = thread_in_warp();
  const Span leaves{cloud.begin / kLeafSize, ceil_div(cloud.end, kLeafSize)};
  const Span branches{cloud.begin / kBranchSize, ceil_div(cloud.end, kBranchSize)};
  const auto rank_in = [&](const Box<T>* boxes, Span span, int i) {
    return span.holds(i) ? fetch(boxes + i).rank_from(centre) : kHighest<Rank<T>>;
  };
  const int steps = ceil_div(branches.size(), kWarpSize);
  int step = 0;
  if (kShrinks && steps > 1) {
    Ranked<T> best{kHighest<Rank<T>>, 0};
    for (int i = 0; i < steps; ++i) {
      const Ranked<T> box{rank_in(tree.branches, branches, branches.begin + i * kWarpSize + lane),
                          i};
      best = box.rank < best.rank ? box : best;
    }
    step = best.nearest_in_warp().row;
  }
  for (int done = 0; done < steps; ++done, step = step + 1 < steps ? step + 1 : 0) {
    const int first_branch = branches.begin + step * kWarpSize;
    visit_boxes(rank_in(tree.branches, branches, first_branch + lane), reach, [&](int branch) {
      const int first_leaf = (first_branch + branch) * kWarpSize;
      visit_boxes(rank_in(tree.leaves, leaves, first_leaf + lane), reach, [&](int leaf) {
        const int position = (first_leaf + leaf) * kLeafSize + lane;
        const Point<T> point = fetch(tree.points + position);
        offer(squared_distance(point.at, centre), point.row, cloud.holds(position));
      });
    });
  }
}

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

// Without a tree it scans the cloud.
template <class T, bool kHasTree>
__global__ void __launch_bounds__(kThreads)
    find_nearest(const NearestParams params, const Tree<T> tree) {
  const Search& search = params.search;
  const int64_t centre = thread_in_grid() / kWarpSize;
  if (centre >= search.centres.rows) {
    return;
  }
  const Query<T> query(search, static_cast<int>(centre));
  const int lane = thread_in_warp();
  Ranked<T> floor{-1, 0};
  bool has_more = query.cloud.size() > 0 && query.at.is_finite();
  for (int first = 0; first < search.slots; first += kWarpSize) {
    const int length = lesser(kWarpSize, search.slots - first);
    Shortlist<T, true> list(floor, length);
    const auto offer = [&](T squared, int row, bool is_in_cloud) {
      list.offer({rank_of(squared), row}, is_in_cloud);
    };
    if (kHasTree && has_more) {
      walk<true>(tree, query.cloud, query.at, [&] { return list.last().rank; }, offer);
    } else if (has_more) {
      for (int base = query.cloud.begin; base < query.cloud.end; base += kWarpSize) {
        const int row = lesser(base + lane, query.cloud.end - 1);
        offer(squared_distance(static_cast<const Xyz<T>*>(search.xyz)[row], query.at), row,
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

template <class T>
__global__ void __launch_bounds__(kThreads)
    find_balls(const BallParams params, const Shell<T> shell, const Tree<T> tree) {
  const Search& search = params.search;
  const int64_t centre = thread_in_grid() / kWarpSize;
  if (centre >= search.centres.rows) {
    return;
  }
  const Query<T> query(search, static_cast<int>(centre));
  const int lane = thread_in_warp();
  int* slots = search.index + centre * search.slots;
  int hits = 0;
  int first_hit = 0;

  // A ball that covers much of its cloud fills sooner from the first points than from all its
  // leaves, so those are scanned for as long as hits keep coming.
  constexpr int64_t kPointsPerHit = 64;
  int scanned = 0;
  for (;
       scanned < query.cloud.size() && hits < search.slots && scanned < (hits + 2) * kPointsPerHit;
       scanned += kWarpSize) {
    const int point = lesser(scanned + lane, query.cloud.size() - 1);
    const T squared = squared_distance(
        static_cast<const Xyz<T>*>(search.xyz)[query.cloud.begin + point], query.at);
    const bool is_hit = point == scanned + lane && shell.holds(squared);
    const unsigned votes = lanes_with(is_hit);
    if (const int slot = hits + __popc(votes & ((1U << lane) - 1)); is_hit && slot < search.slots) {
      slots[slot] = point;
    }
    first_hit = hits == 0 ? scanned + kernel::cuda::lowest_bit(votes) : first_hit;
    hits = lesser(hits + __popc(votes), search.slots);
  }

  Ranked<T> floor{0, query.cloud.begin + scanned - 1};
  for (bool has_more = query.at.is_finite() && scanned < query.cloud.size();
       has_more && hits < search.slots;) {
    Shortlist<T, false> list(floor, lesser(kWarpSize, search.slots - hits));
    walk<false>(
        tree, query.cloud, query.at, [&] { return rank_of(shell.outer) - 1; },
        [&](T squared, int row, bool is_in_cloud) {
          list.offer({0, row}, is_in_cloud && shell.holds(squared));
        });
    const int found = list.found();
    const int point = list.own().row - query.cloud.begin;
    if (lane < found) {
      slots[hits + lane] = point;
    }
    first_hit = hits == 0 ? __shfl_sync(kWholeWarp, point, 0) : first_hit;
    hits += found;
    has_more = found == kWarpSize;
    floor = list.last();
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
  const int lane = thread_in_warp();
  const Xyz<T>* xyz = static_cast<const Xyz<T>*>(search.xyz) + cloud.begin;
  int* slots = search.index + int64_t{centres.begin} * search.slots;
  Xyz<T> at[kBallsPerScan];
  int hits[kBallsPerScan];
#pragma unroll
  for (int i = 0; i < kBallsPerScan; ++i) {
    at[i] = static_cast<const Xyz<T>*>(search.new_xyz)[lesser(centres.begin + i, centres.end - 1)];
    hits[i] = i < centres.size() ? 0 : search.slots;
  }
  int fewest = 0;
  for (int base = 0; base < cloud.size() && fewest < search.slots; base += kBranchSize) {
    unsigned bits[kBallsPerScan]{};
    const int steps = lesser(ceil_div(cloud.size() - base, kWarpSize), kWarpSize);
#pragma unroll 4
    for (int step = 0; step < steps; ++step) {
      const int point = base + step * kWarpSize + lane;
      const Xyz<T> p = point < cloud.size() ? xyz[point] : Xyz<T>{kNone, kNone, kNone};
#pragma unroll
      for (int i = 0; i < kBallsPerScan; ++i) {
        const unsigned votes = lanes_with(shell.holds(squared_distance(p, at[i])));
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
      hits[i] = lesser(__shfl_sync(kWholeWarp, through_lane, kWarpSize - 1), search.slots);
      fewest = lesser(fewest, hits[i]);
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
  const int end = lesser(next + kBallsPerScan, centres.rows);
  while (next < end) {
    const int cloud = centres.cloud_of(next);
    const Span together{next, lesser(end, centres.span(cloud).end)};
    scan_cloud(params, shell, params.search.points.span(cloud), together);
    next = together.end;
  }
}

// Building a tree takes as long as scanning some 30 million pairs, or one warp a long cloud.
bool tree_pays(const Search& search) {
  const int64_t mean = search.points.mean_size();
  return search.points.size_bound() > 32 * kBranchSize ||
         (mean >= kBranchSize / 4 && mean * search.centres.rows > 30'000'000);
}

// find_few_nearest tests every leaf's box, and needs enough centres to fill the device.
bool has_many_centres_for_few_points(const Search& search) {
  return search.slots <= kFew && search.points.mean_size() <= 16 * kBranchSize &&
         search.centres.rows >= 32 * kFewThreads && search.centres.mean_size() >= kFewThreads;
}

template <class T>
Tree<T> tree_for(const Search& search, const kernel::CudaContext& context) {
  return build_tree(static_cast<const Xyz<T>*>(search.xyz), search.points, context);
}

}  // namespace
}  // namespace cuda

void run(const BallParams& params, const kernel::CudaContext& context) {
  using namespace cuda;
  const Search& search = params.search;
  visit_coordinates(search.is_double, [&](auto coordinate) {
    using T = decltype(coordinate);
    if (tree_pays(search)) {
      launch(find_balls<T>, ceil_div(search.centres.rows, kWarps), kThreads, context, params,
             Shell<T>(params), tree_for<T>(search, context));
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
    const bool has_tree = tree_pays(search);
    if (has_tree && has_many_centres_for_few_points(search)) {
      launch(find_few_nearest<T>, ceil_div(search.centres.rows, kFewThreads),
             {kFewThreads, sizeof(StagedLeaves<T>)}, context, params, tree_for<T>(search, context));
      return;
    }
    launch(has_tree ? find_nearest<T, true> : find_nearest<T, false>,
           ceil_div(search.centres.rows, kWarps), kThreads, context, params,
           has_tree ? tree_for<T>(search, context) : Tree<T>{});
  });
}

}  // namespace offgrid::points
