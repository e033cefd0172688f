// What the sampling of large clouds does about holes and duplicates. These are kernels of their
// own, before and after the rounds, which have no register to spare.
#pragma once

#include "core/kernel/cuda/launch.cuh"
#include "points/rules.h"
#include "spatial/cuda/bvh.cuh"

namespace offgrid::points::cuda {

using namespace spatial;
using namespace spatial::cuda;

using kernel::cuda::lane_id;
using kernel::cuda::thread_in_block;
using kernel::cuda::warp_id;

constexpr int kHoleThreads = 1024;

// A block owns a cloud. A thread searches every kHoleThreads-th point for the first pick.
template <class T>
__global__ void __launch_bounds__(kHoleThreads)
    start_sampling(const SampleParams params, int64_t* starts, const kernel::FaultSink faults) {
  __shared__ int fewest_steps;
  const auto* xyz = static_cast<const Xyz<T>*>(params.xyz);
  const SampleJob job(params, static_cast<int>(blockIdx.x), faults);
  int start = job.start;
  if (job.picks > 0 && !xyz[start].is_finite()) {
    if (thread_in_block() == 0) {
      fewest_steps = job.points.size();
    }
    __syncthreads();
    atomicMin(&fewest_steps,
              job.steps_to_finite(xyz, thread_in_block(), static_cast<int>(blockDim.x)));
    __syncthreads();
    start = job.row_after(fewest_steps);
  }
  if (thread_in_block() == 0) {
    starts[blockIdx.x] = start - job.points.begin;
  }
}

// Once only duplicates of picks and holes are left, all of each kind tie, and a round would pick
// just one. Instead one block fills the slots from `done` on, with a thread for each row in turn.
template <class T>
__device__ __forceinline__ void finish_in_row_order(const SampleJob& job, const Xyz<T>* xyz,
                                                    Rank<T>* is_taken, int done) {
  __shared__ int of_warp[kWarpSize];
  const int thread = thread_in_block();
  const auto threads = static_cast<int>(blockDim.x);
  for (int row = job.points.begin + thread; row < job.points.end; row += threads) {
    is_taken[row] = 0;
  }
  __syncthreads();
  for (int slot = thread; slot < done; slot += threads) {
    is_taken[job.origin + job.out[slot]] = 1;
  }
  for (const bool is_finite : {true, false}) {
    for (int first = job.points.begin; first < job.points.end && done < job.picks;
         first += threads) {
      __syncthreads();
      const int row = first + thread;
      const bool is_next =
          row < job.points.end && is_taken[row] == 0 && xyz[row].is_finite() == is_finite;
      const unsigned votes = ballot(is_next);
      if (lane_id() == 0) {
        of_warp[warp_id()] = __popc(votes);
      }
      const int count = __syncthreads_count(static_cast<int>(is_next));
      const int slot =
          done + __popc(votes & ((1U << lane_id()) - 1)) +
          __reduce_add_sync(kWholeWarp, lane_id() < warp_id() ? of_warp[lane_id()] : 0);
      if (is_next && slot < job.picks) {
        job.write(slot, row);
      }
      done += count;
    }
  }
}

// A block owns a cloud of over `done_size` points, of which `filled` slots are written.
template <class T>
__global__ void __launch_bounds__(kHoleThreads)
    finish_sampling(const SampleParams params, Rank<T>* is_taken, int done_size, const int* filled,
                    const kernel::FaultSink faults) {
  const auto* xyz = static_cast<const Xyz<T>*>(params.xyz);
  const SampleJob job(params, static_cast<int>(blockIdx.x), faults);
  if (job.points.size() <= done_size || job.picks == 0) {
    return;
  }
  if (filled[blockIdx.x] < job.picks) {
    finish_in_row_order(job, xyz, is_taken, filled[blockIdx.x]);
  }
  __syncthreads();
  if (thread_in_block() == 0) {
    job.drop_holes(xyz);
  }
}

}  // namespace offgrid::points::cuda
