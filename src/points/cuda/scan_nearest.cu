// The nearest neighbours in any dimension, by measuring all pairs of a set.
//
// A warp owns up to eight centres, whose coordinates it keeps in shared memory, and each lane
// measures four points against them all. Each centre has a list of warp_lists.cuh. For more than 32
// neighbours it scans again, beyond the last that it wrote.
#include "points/cuda/warp_lists.cuh"
#include "points/edges/kernels.h"

namespace offgrid::points {
namespace cuda {
namespace {

using kernel::cuda::Lanes;
using kernel::cuda::Unrolled;

constexpr int kWarps = 4;
constexpr int kPoints = 4;
constexpr int kStagedDimensions = 64;

// The squared distances of the points from `first` on. Those past the last tile repeat it.
template <class T, int kCentres>
__device__ __forceinline__ void measure(const ScanNearestParams<T>& p, int64_t first_centre,
                                        int64_t first, Lanes<T, kCentres>* staged, bool is_staged,
                                        Lanes<T, kCentres> (&sums)[kPoints]) {
  static_assert(ScanSet<T>::kStep == kWarpSize);
  const ScanSet<T>& scan = p.scan;
  const int64_t own = first + int64_t{kPoints} * lane_id();
  const int64_t last_tile = (scan.rows - 1) / kWarpSize;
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
#pragma unroll 8
    for (int d = 0; d < count; ++d) {
      const Lanes<T, kCentres> centres = staged[d];
      const auto points = Unrolled<kPoints>::load<T>(column + d * kWarpSize);
#pragma unroll
      for (int i = 0; i < kPoints; ++i) {
        const Lanes<T, kCentres> gaps = Unrolled<kCentres>::splat(points.lane[i]) - centres;
        sums[i] = sums[i] + gaps * gaps;
      }
    }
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

// What a warp keeps for each centre between its turns.
template <class T>
struct Progress {
  Ranked<T> best[kWarpSize];
  Ranked<T> floor;
  int begin;
  int end;
};

template <class T, int kCentres>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    scan_nearest(const __grid_constant__ ScanNearestParams<T> p) {
  __shared__ Lanes<T, kCentres> all_staged[kWarps][kStagedDimensions];
  __shared__ Progress<T> all_progress[kWarps][kCentres];
  const ScanSet<T>& scan = p.scan;
  const int64_t first_centre = kernel::cuda::thread_in_grid() / kWarpSize * kCentres;
  if (first_centre >= p.centres) {
    return;
  }
  Progress<T>(&progress)[kCentres] = all_progress[kernel::cuda::warp_id()];
  const int64_t own = min(first_centre + lane_id() % kCentres, p.centres - 1);
  const auto begin = static_cast<int>(kernel::clamp<int64_t>(scan.spans[2 * own], 0, scan.rows));
  const auto end =
      static_cast<int>(kernel::clamp<int64_t>(scan.spans[2 * own + 1], begin, scan.rows));
  if (lane_id() < kCentres) {
    progress[lane_id()].floor = {-1, 0};
    progress[lane_id()].begin = begin;
    progress[lane_id()].end = end;
  }
  const int lowest = warp_min(begin) / kWarpSize * kWarpSize;
  const int highest = warp_max(end);
  for (int slot = 0; slot < scan.slots; slot += kWarpSize) {
    const int length = min(kWarpSize, scan.slots - slot);
    for (Progress<T>& centre : progress) {
      centre.best[lane_id()] = WarpTopK<T, true>::nothing();
    }
    for (int first = lowest; first < highest; first += kPoints * kWarpSize) {
      Lanes<T, kCentres> sums[kPoints]{};
      measure(p, first_centre, first, all_staged[kernel::cuda::warp_id()],
              scan.dimensions <= kStagedDimensions && first > lowest, sums);
      // The centres take turns in the first lanes of the sums, which keeps the code short.
#pragma unroll 1
      for (Progress<T>& centre : progress) {
        WarpTopK<T, true> list(centre.floor, length, centre.best[lane_id()]);
        Ranked<T> points[kPoints];
#pragma unroll
        for (int i = 0; i < kPoints; ++i) {
          const int row = first + kPoints * lane_id() + i;
          const Ranked<T> point{rank_of(sums[i].lane[0]), row};
          points[i] = row >= centre.begin && row < centre.end && centre.floor.is_nearer_than(point)
                          ? point
                          : list.nothing();
          sums[i] =
              Lanes<T, kCentres>::generate([&](int c) { return sums[i].lane[(c + 1) % kCentres]; });
        }
        offer_best_first(list, points);
        centre.best[lane_id()] = list.own();
      }
    }
    __syncwarp();
    for (int c = 0; c < kCentres && first_centre + c < p.centres; ++c) {
      const WarpTopK<T, true> list(progress[c].floor, length, progress[c].best[lane_id()]);
      const int found = list.found();
      if (lane_id() < length) {
        scan.index[(first_centre + c) * scan.slots + slot + lane_id()] =
            lane_id() < found ? list.own().row : 0;
      }
      __syncwarp();
      if (lane_id() == 0) {
        int& count = scan.count[first_centre + c];
        count = (slot > 0 ? count : 0) + found;
        progress[c].floor = list.last();
      }
    }
  }
}

}  // namespace
}  // namespace cuda

template <class T>
void run(const ScanNearestParams<T>& params, const kernel::CudaContext& context) {
  using namespace cuda;
  const auto start = [&](auto* entry, int centres) {
    kernel::cuda::launch(entry, kernel::ceil_div<int64_t>(params.centres, kWarps * centres),
                         kWarps * kWarpSize, context, params);
  };
  // More centres to a warp share more loads, but leave fewer warps to fill the device.
  const int64_t per_sm = params.centres / kernel::cuda::device_limits().sm_count;
  if (per_sm < 16) {
    start(scan_nearest<T, 1>, 1);
  } else if (per_sm < 64) {
    start(scan_nearest<T, 2>, 2);
  } else {
    start(scan_nearest<T, 8>, 8);
  }
}

template void run(const ScanNearestParams<float>&, const kernel::CudaContext&);
template void run(const ScanNearestParams<double>&, const kernel::CudaContext&);

}  // namespace offgrid::points
