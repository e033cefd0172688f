// The nearest neighbours in any dimension, by measuring all pairs of a set.
//
// A team of warps owns up to eight centres. Each warp takes its own 128 points at a time, and each
// lane measures four of them against all the centres. The warps then share out the centres, each of
// which has a list of warp_lists.cuh. For more than 32 neighbours a team scans again, beyond the
// last that it wrote.
#include "points/cuda/warp_lists.cuh"
#include "points/edges/kernels.h"

namespace offgrid::points {
namespace cuda {
namespace {

using kernel::cuda::Lanes;
using kernel::cuda::Unrolled;
using spatial::Span;

constexpr int kWarps = 4;
constexpr int kTileThreads = 256;
constexpr int kPoints = 4;
constexpr int kTurnPoints = kPoints * kWarpSize;
constexpr int kStagedDimensions = 64;

// A thread owns an element of ScanSet::points. Rows past the last repeat it.
template <class T>
__global__ void tile_points(const __grid_constant__ ScanNearestParams<T> p, int64_t count,
                            T* tiles) {
  if (const int64_t i = kernel::cuda::thread_in_grid(); i < count) {
    const int64_t tile = i / kWarpSize / p.scan.dimensions;
    const int64_t row = min(tile * kWarpSize + lane_id(), p.scan.sets.rows - 1);
    tiles[i] = p.points[(row - tile) * p.scan.dimensions + i / kWarpSize];
  }
}

// Takes kBatch dimensions at a time, and the rest in ever smaller batches. In a plain loop, the
// compiler starts each load just before its use.
template <int kBatch, class T, int kCentres>
__device__ __forceinline__ void add_dimensions(const T* column, const Lanes<T, kCentres>* staged,
                                               int count, Lanes<T, kCentres> (&sums)[kPoints]) {
#pragma unroll 1
  for (; count >= kBatch; count -= kBatch, column += kBatch * kWarpSize, staged += kBatch) {
    const auto points = Lanes<Lanes<T, kPoints>, kBatch>::generate(
        [&](int d) { return Unrolled<kPoints>::load<T>(column + d * kWarpSize); });
#pragma unroll
    for (int d = 0; d < kBatch; ++d) {
      const Lanes<T, kCentres> centres = staged[d];
#pragma unroll
      for (int i = 0; i < kPoints; ++i) {
        const Lanes<T, kCentres> gaps = Unrolled<kCentres>::splat(points.lane[d].lane[i]) - centres;
        sums[i] = sums[i] + gaps * gaps;
      }
    }
  }
  if constexpr (kBatch > 1) {
    add_dimensions<kBatch / 2>(column, staged, count, sums);
  }
}

// The squared distances of the points from `first` on. Those past the last tile repeat it.
template <class T, int kCentres>
__device__ __forceinline__ void measure(const ScanNearestParams<T>& p, int64_t first_centre,
                                        int64_t first, Lanes<T, kCentres>* staged, bool is_staged,
                                        Lanes<T, kCentres> (&sums)[kPoints]) {
  static_assert(ScanSet<T>::kStep == kWarpSize);
  const ScanSet<T>& scan = p.scan;
  const int64_t own = first + int64_t{kPoints} * lane_id();
  const int64_t last_tile = (scan.sets.rows - 1) / kWarpSize;
  for (int64_t from = 0; from < scan.dimensions; from += kStagedDimensions) {
    const auto count = static_cast<int>(min<int64_t>(scan.dimensions - from, kStagedDimensions));
    __syncwarp();
    for (int d = lane_id(); d < count && !is_staged; d += kWarpSize) {
      staged[d] = Lanes<T, kCentres>::generate([&](int c) {
        return scan.centres[min(first_centre + c, p.centres - 1) * scan.dimensions + from + d];
      });
    }
    __syncwarp();
    const T* column =
        scan.points +
        ((min(own / kWarpSize, last_tile) * scan.dimensions + from) * kWarpSize + own % kWarpSize);
    add_dimensions<32 / sizeof(T)>(column, staged, count, sums);
  }
}

// The lanes' best points shut out most of their others.
template <class T>
__device__ __forceinline__ void offer_best_first(WarpTopK<T, true>& list,
                                                 Ranked<T> (&points)[kPoints]) {
#pragma unroll 1
  for (int round = 0; round < kPoints; ++round) {
#pragma unroll
    for (int i = kPoints - 1; i > 0; --i) {
      const Ranked<T> before = points[i - 1];
      const bool swaps = points[i].is_nearer_than(before);
      points[i - 1] = swaps ? points[i] : before;
      points[i] = swaps ? before : points[i];
    }
    if (ballot(points[0].is_nearer_than(list.last())) == 0) {
      return;
    }
    list.offer(points[0], true);
    points[0] = list.nothing();
  }
}

// What is kept for each centre between its turns.
template <class T>
struct Progress {
  Ranked<T> best[kWarpSize];
  Ranked<T> floor;
  Span set;
};

// Offers the points from `first` on, whose squared distances the lanes have.
template <class T>
__device__ __forceinline__ void offer_turn(Progress<T>& centre, int length, int first,
                                           Lanes<T, kPoints> distances) {
  WarpTopK<T, true> list(centre.floor, length, centre.best[lane_id()]);
  Ranked<T> points[kPoints];
#pragma unroll
  for (int i = 0; i < kPoints; ++i) {
    const Ranked<T> point{rank_of(distances.lane[i]), first + kPoints * lane_id() + i};
    points[i] =
        centre.set.holds(point.row) && centre.floor.is_nearer_than(point) ? point : list.nothing();
  }
  offer_best_first(list, points);
  centre.best[lane_id()] = list.own();
}

template <class T>
__device__ __forceinline__ void write_slots(const ScanSet<T>& scan, int64_t number, int slot,
                                            int length, Progress<T>& centre) {
  const WarpTopK<T, true> list(centre.floor, length, centre.best[lane_id()]);
  const int found = list.found();
  if (lane_id() < length) {
    scan.index[number * scan.slots + slot + lane_id()] = lane_id() < found ? list.own().row : 0;
  }
  __syncwarp();
  if (lane_id() == 0) {
    scan.count[number] = (slot > 0 ? scan.count[number] : 0) + found;
    centre.floor = list.last();
  }
}

// A team is one warp or all.
template <class T, int kCentres, int kTeam>
__global__ void __launch_bounds__(kWarps* kWarpSize, 5)
    scan_nearest(const __grid_constant__ ScanNearestParams<T> p) {
  constexpr int kOwn = kCentres / kTeam;
  __shared__ Lanes<T, kCentres> staged[kWarps][kStagedDimensions];
  __shared__ Lanes<T, kPoints> distances[kWarps][kCentres][kWarpSize];
  __shared__ Progress<T> all_progress[kWarps][kOwn];
  const auto sync_team = [] { kTeam == 1 ? __syncwarp() : __syncthreads(); };
  const ScanSet<T>& scan = p.scan;
  const int warp = kernel::cuda::warp_id();
  const int member = warp % kTeam;
  const int64_t first_centre = kernel::cuda::thread_in_grid() / kWarpSize / kTeam * kCentres;
  if (first_centre >= p.centres) {
    return;
  }
  Progress<T>(&progress)[kOwn] = all_progress[warp];
  const Span set = scan.sets.of(min(first_centre + lane_id() % kCentres, p.centres - 1));
  if (lane_id() / kOwn == member) {
    progress[lane_id() % kOwn].floor = {-1, 0};
    progress[lane_id() % kOwn].set = set;
  }
  const int lowest = warp_min(set.begin) / kWarpSize * kWarpSize;
  const int highest = warp_max(set.end);
  for (int slot = 0; slot < scan.slots; slot += kWarpSize) {
    const int length = min(kWarpSize, scan.slots - slot);
    for (Progress<T>& centre : progress) {
      centre.best[lane_id()] = WarpTopK<T, true>::nothing();
    }
    for (int first = lowest; first < highest; first += kTeam * kTurnPoints) {
      Lanes<T, kCentres> sums[kPoints]{};
      if (const int own = first + member * kTurnPoints; own < highest) {
        measure(p, first_centre, own, staged[warp],
                scan.dimensions <= kStagedDimensions && first > lowest, sums);
      }
      sync_team();
#pragma unroll
      for (int c = 0; c < kCentres; ++c) {
        distances[warp][c][lane_id()] =
            Lanes<T, kPoints>::generate([&](int i) { return sums[i].lane[c]; });
      }
      sync_team();
#pragma unroll 1
      for (int i = 0; i < kCentres && first + i / kOwn * kTurnPoints < highest; ++i) {
        offer_turn(progress[i % kOwn], length, first + i / kOwn * kTurnPoints,
                   distances[warp - member + i / kOwn][member * kOwn + i % kOwn][lane_id()]);
      }
    }
    __syncwarp();
    for (int c = 0; c < kOwn && first_centre + member * kOwn + c < p.centres; ++c) {
      write_slots(scan, first_centre + member * kOwn + c, slot, length, progress[c]);
    }
  }
}

}  // namespace
}  // namespace cuda

template <class T>
void run(const ScanNearestParams<T>& params, const kernel::CudaContext& context) {
  using namespace cuda;
  const int64_t count = kernel::ceil_div<int64_t>(params.scan.sets.rows, kWarpSize) * kWarpSize *
                        params.scan.dimensions;
  // NOLINTNEXTLINE(misc-const-correctness): a kernel writes it.
  T* tiles = context.scratch->take<T>(count);
  kernel::cuda::launch(tile_points<T>, kernel::ceil_div<int64_t>(count, kTileThreads), kTileThreads,
                       context, params, count, tiles);
  ScanNearestParams<T> tiled = params;
  tiled.scan.points = tiles;
  const auto start = [&](auto* entry, int centres_of_block) {
    kernel::cuda::launch(entry, kernel::ceil_div<int64_t>(params.centres, centres_of_block),
                         kWarps * kWarpSize, context, tiled);
  };
  // More centres to a block share more loads, but leave fewer warps to fill the device.
  constexpr int kMostCentres = 32 / sizeof(T);
  const int64_t per_sm = params.centres / kernel::cuda::device_limits().sm_count;
  if (per_sm < 32) {
    start(scan_nearest<T, kWarps, kWarps>, kWarps);
  } else if (per_sm < 128) {
    start(scan_nearest<T, kMostCentres, kWarps>, kMostCentres);
  } else {
    start(scan_nearest<T, kMostCentres, 1>, kWarps * kMostCentres);
  }
}

template void run(const ScanNearestParams<float>&, const kernel::CudaContext&);
template void run(const ScanNearestParams<double>&, const kernel::CudaContext&);

}  // namespace offgrid::points
