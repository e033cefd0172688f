// Farthest point sampling. A point's rank is its least squared distance to
// the picks so far, and the next pick has the highest.
#include <algorithm>
#include <cstdint>

#include "core/kernel/cuda/ptx.cuh"
#include "points/cuda/sample_holes.cuh"
#include "points/cuda/sample_in_rounds.cuh"

namespace offgrid::points {
namespace cuda {
namespace {

// The rank of a pick, so that its duplicates, and then holes, come before it.
constexpr int kTaken = kNoPoint;

constexpr int kRegisterThreads = 512;
constexpr int kMaxPerThread = 8;
constexpr int kFewWarps = 4;
constexpr int kRegisterCapacity = kRegisterThreads * kMaxPerThread;

// The first of those with the highest rank. It overwrites `points`.
template <class T, int kCount>
__device__ __forceinline__ Ranked<T> first_highest(Ranked<T> (&points)[kCount]) {
#pragma unroll
  for (int step = 1; step < kCount; step *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2 * step) {
      points[i] = points[i + step].rank > points[i].rank ? points[i + step] : points[i];
    }
  }
  return points[0];
}

// A block owns a cloud. A thread keeps a few points in registers, and a pick costs one barrier.
// With kFewWarps or fewer, each thread compares the warps' best itself, which is sooner than two
// more reductions. Clouds that do not fit are left alone.
template <class T, int kPerThread, bool kHasFewWarps>
__global__ void __launch_bounds__(kRegisterThreads)
    sample_in_registers(const SampleParams params, const kernel::FaultSink faults) {
  alignas(16) __shared__ Ranked<T> best_of_warp[2][kRegisterThreads / kWarpSize];
  SampleJob job(params, static_cast<int>(blockIdx.x), faults);
  const auto threads = static_cast<int>(blockDim.x);
  if (job.points.size() > threads * kPerThread) {
    return;
  }
  const int warps = kernel::ceil_div(job.points.size(), kWarpSize * kPerThread);
  if (job.picks == 0) {
    job.write_spare_slots(thread_in_block(), threads);
    return;
  }
  if (warp_id() >= warps) {
    return;
  }
  const auto* __restrict__ xyz = static_cast<const Xyz<T>*>(params.xyz);
  const int first_row = job.points.begin + thread_in_block() * kPerThread;
  const int warp_to_read = kernel::min(lane_id(), warps - 1);
  if (const int absent = warps + thread_in_block(); kHasFewWarps && absent < kFewWarps) {
    best_of_warp[0][absent] = best_of_warp[1][absent] = {kTaken, 0};
  }
  // The row with the highest rank in the cloud. Calls in a row must differ in `parity`.
  const auto highest = [&](const Rank<T>(&of_row)[kPerThread], int parity) {
    Ranked<T> best[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      best[i] = {of_row[i], first_row + i};
    }
    const Ranked<T> own = first_highest(best);
    // Rows rise with the lane, so the first leader has the lowest.
    const unsigned leaders = ballot(own.rank == warp_max(own.rank));
    if ((leaders & -leaders) == 1U << lane_id()) {
      best_of_warp[parity][warp_id()] = own;
    }
    kernel::cuda::named_barrier_sync(warps * kWarpSize);
    if constexpr (kHasFewWarps) {
      Ranked<T> of_warps[kFewWarps];
#pragma unroll
      for (int i = 0; i < kFewWarps; ++i) {
        of_warps[i] = best_of_warp[parity][i];
      }
      return first_highest(of_warps).row;
    } else {
      return best_of_warp[parity][warp_to_read].farthest_in_warp().row;
    }
  };

  Xyz<T> at[kPerThread];
  Rank<T> ranks[kPerThread];
  // For the first pick, finite points from the start on rank above those before it.
  Rank<T> as_start[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int row = first_row + i;
    at[i] = xyz[kernel::min(row, job.points.end - 1)];
    ranks[i] = row < job.points.end ? first_rank(at[i]) : kTaken;
    as_start[i] = (ranks[i] >= 0 ? 2 : 0) + (row >= job.start ? 1 : 0);
  }
  job.start = highest(as_start, 1);

  int pick = job.start;
#pragma unroll 2
  for (int slot = 0; slot < job.picks; ++slot) {
    const Xyz<T> picked = xyz[pick];
    if (thread_in_block() == 0) {
      job.write(slot, pick);
    }
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      ranks[i] = pick - first_row == i ? kTaken : ranks[i];
      ranks[i] = kernel::min(ranks[i], rank_of(squared_distance(at[i], picked)));
    }
    pick = highest(ranks, slot % 2);
  }
  job.write_spare_slots(thread_in_block(), warps * kWarpSize);
  if (thread_in_block() == 0) {
    job.drop_holes(xyz);
  }
}

// As many blocks as leave each an SM. A build for older GPUs has no cluster code.
template <class Kernel>
int cluster_size(Kernel* entry, int clouds) {
  constexpr int kLargestCluster = 8;
  const kernel::cuda::DeviceLimits limits = kernel::cuda::device_limits();
  cudaFuncAttributes attributes{};
  const bool can_cluster = limits.has_clusters &&
                           cudaFuncGetAttributes(&attributes, entry) == cudaSuccess &&
                           attributes.ptxVersion >= 90;
  int size = can_cluster ? kLargestCluster : 1;
  while (size > 1 && clouds > limits.sm_count / size) {
    size /= 2;
  }
  return size;
}

template <class T>
void sample(const SampleParams& params, const kernel::CudaContext& context) {
  using kernel::cuda::launch;
  const Clouds& clouds = params.points;
  // A stack's sizes are on the device, so it may need both kernels.
  int capacity = -1;
  if (clouds.mean_size() <= kRegisterCapacity) {
    const int wanted =
        std::min({clouds.size_bound(), 3 * clouds.mean_size() + 1, kRegisterCapacity});
    const int per_thread =
        wanted > kFewWarps * kWarpSize * kMaxPerThread / 2 ? kMaxPerThread : kMaxPerThread / 2;
    const int warps = std::max(1, kernel::ceil_div(wanted, per_thread * kWarpSize));
    capacity = warps * kWarpSize * per_thread;
    auto* entry = warps <= kFewWarps ? sample_in_registers<T, kMaxPerThread, true>
                                     : sample_in_registers<T, kMaxPerThread, false>;
    entry = per_thread < kMaxPerThread ? sample_in_registers<T, kMaxPerThread / 2, true> : entry;
    launch(entry, clouds.count, warps * kWarpSize, context, params, context.faults);
  }
  if (clouds.size_bound() > capacity) {
    const Bvh<T> bvh = build_bvh(static_cast<const Xyz<T>*>(params.xyz), clouds, context);
    const int cluster = cluster_size(sample_in_rounds<T>, clouds.count);
    auto* ranks = context.scratch->take<Rank<T>>(clouds.rows);
    auto* filled = context.scratch->take<int>(clouds.count);
    auto* starts = context.scratch->take<int64_t>(clouds.count);
    launch(start_sampling<T>, clouds.count, kHoleThreads, context, params, starts, context.faults);
    SampleParams started = params;
    started.start = {.data = starts, .is_int64 = true};
    launch(sample_in_rounds<T>, int64_t{clouds.count} * cluster,
           {std::max(kBuckets / cluster, kMinThreads), sizeof(SharedStorage<T>), cluster}, context,
           started, bvh, ranks, capacity, filled, context.faults);
    launch(finish_sampling<T>, clouds.count, kHoleThreads, context, started, ranks, capacity,
           filled, context.faults);
  }
}

}  // namespace
}  // namespace cuda

void run(const SampleParams& params, const kernel::CudaContext& context) {
  visit_coordinates(params.is_double,
                    [&](auto coordinate) { cuda::sample<decltype(coordinate)>(params, context); });
}

}  // namespace offgrid::points
