// From counts to offsets.
#include <algorithm>
#include <cstdint>

#include "core/kernel/cuda/dependent_launch.cuh"
#include "core/kernel/cuda/warp.cuh"
#include "points/rules.h"

namespace offgrid::points {
namespace {

using kernel::cuda::kWarpSize;
using kernel::cuda::kWholeWarp;
using kernel::cuda::launch;
using kernel::cuda::thread_in_block;

// A block is one warp, and scans one list.
__global__ void scan_counts(const OffsetsParams params, const kernel::FaultSink faults) {
  kernel::cuda::take_turn();
  const CountList list = blockIdx.x == 0 ? params.points : params.centres;
  const int lane = thread_in_block();
  if (lane == 0) {
    list.offsets[0] = 0;
  }
  int64_t before = 0;
  for (int first = 0; first < params.clouds; first += kWarpSize) {
    const int cloud = first + lane;
    const int64_t total = kernel::cuda::warp_prefix_sum(
        cloud < params.clouds ? checked_count(list, cloud, faults) : 0);
    if (cloud < params.clouds) {
      write_offset(list, cloud, params.clouds, before + total, faults);
    }
    before += __shfl_sync(kWholeWarp, total, kWarpSize - 1);
  }
}

constexpr int kParcelSize = 512;

struct Parcel {
  int values[kParcelSize];
};

__global__ void unpack_parcel(const __grid_constant__ Parcel parcel, int* out) {
  out[thread_in_block()] = parcel.values[thread_in_block()];
}

}  // namespace

void run(const OffsetsParams& params, const kernel::CudaContext& context) {
  kernel::cuda::launch_dependent(scan_counts, params.centres.offsets != nullptr ? 2 : 1, kWarpSize,
                                 context, params, context.faults);
}

// The values travel as kernel arguments, which a graph keeps a copy of.
void run(const UploadParams& params, const kernel::CudaContext& context) {
  for (int first = 0; first < params.count; first += kParcelSize) {
    const int count = std::min(kParcelSize, params.count - first);
    Parcel parcel{};
    std::copy_n(params.values + first, count, parcel.values);
    launch(unpack_parcel, 1, count, context, parcel, params.out + first);
  }
}

}  // namespace offgrid::points
