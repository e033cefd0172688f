#include <cstdint>

#include "core/kernel/cuda/warp.cuh"
#include "points/kernels.h"

namespace offgrid::points {
namespace {

using kernel::cuda::kWarpSize;

constexpr int kThreads = 256;

// A thread tests a point, and its warp then clears the holes' rows one after another.
__global__ void __launch_bounds__(kThreads) clear_holes(const ClearHolesParams params) {
  const int64_t own = kernel::cuda::thread_in_grid();
  const int lane = kernel::cuda::lane_id();
  const int64_t words = params.row_bytes / 2;
  for (unsigned left = kernel::cuda::ballot(own < params.rows && params.holes.at(own)); left != 0;
       left &= left - 1) {
    const int64_t row = own - lane + kernel::cuda::lowest_bit(left);
    for (int64_t i = lane; i < words; i += kWarpSize) {
      static_cast<uint16_t*>(params.values)[row * words + i] = 0;
    }
  }
}

}  // namespace

void run(const ClearHolesParams& params, const kernel::CudaContext& context) {
  kernel::cuda::launch(clear_holes, kernel::ceil_div<int64_t>(params.rows, kThreads), kThreads,
                       context, params);
}

}  // namespace offgrid::points
