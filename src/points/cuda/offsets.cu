// From counts to offsets.
#include <algorithm>
#include <cstdint>

#include "core/kernel/cuda/dependent_launch.cuh"
#include "core/kernel/cuda/warp.cuh"
#include "points/rules.h"

namespace offgrid::points {
namespace {

using namespace kernel::cuda;

constexpr int kMostWarps = 32;

// A block scans one list, with a cloud in each thread.
__global__ void __launch_bounds__(kMostWarps* kWarpSize)
    scan_counts(const OffsetsParams params, const kernel::FaultSink faults) {
  __shared__ int64_t totals[kMostWarps];
  take_turn();
  const CountList list = blockIdx.x == 0 ? params.points : params.centres;
  if (thread_in_block() == 0) {
    list.offsets[0] = 0;
  }
  int64_t before = 0;
  for (int first = 0; first < params.clouds; first += static_cast<int>(blockDim.x)) {
    const int cloud = first + thread_in_block();
    const int64_t total =
        warp_prefix_sum(cloud < params.clouds ? checked_count(list, cloud, faults) : 0);
    if (lane_id() == kWarpSize - 1) {
      totals[warp_id()] = total;
    }
    __syncthreads();
    const int64_t of_warp = lane_id() < warps_in_block() ? totals[lane_id()] : 0;
    const int64_t earlier = warp_sum(lane_id() < warp_id() ? of_warp : 0);
    if (cloud < params.clouds) {
      write_offset(list, cloud, params.clouds, before + earlier + total, faults);
    }
    before += warp_sum(of_warp);
    __syncthreads();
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
  const int warps = std::clamp(kernel::ceil_div(params.clouds, kWarpSize), 1, kMostWarps);
  launch_dependent(scan_counts, params.centres.offsets != nullptr ? 2 : 1, warps * kWarpSize,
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
