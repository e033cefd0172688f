// Between the square of coefficients and their triangle, as a transpose through shared memory.
//
// A block owns 32 orders of one degree in 32 planes. A warp moves a row of that tile at a time.
#include "core/kernel/cuda/launch.cuh"
#include "sphere/harmonics/cuda_kernels.h"

namespace offgrid::sphere {
namespace {

using kernel::cuda::kWarpSize;
using kernel::cuda::lane_id;
using kernel::cuda::warp_id;

constexpr int kWarps = 4;
constexpr int kRowsOfWarp = kWarpSize / kWarps;

template <bool kUnpacks>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    move_triangle(const TriangleParams p, unsigned order_tiles, unsigned plane_tiles) {
  __shared__ float2 tile[kWarpSize][kWarpSize + 1];
  const auto first_order = static_cast<int>(blockIdx.x % order_tiles * kWarpSize);
  const int64_t first_plane = int64_t{blockIdx.x / order_tiles % plane_tiles} * kWarpSize;
  const auto l = static_cast<int>(blockIdx.x / order_tiles / plane_tiles);
  if (!kUnpacks && first_order > l) {
    return;
  }
  // Of this lane's entry in a row of the tile, or -1 if it has none.
  const auto place = [&](bool in_square, int row) -> int64_t {
    const int m = first_order + (in_square ? lane_id() : row);
    const int64_t plane = first_plane + (in_square ? row : lane_id());
    if (plane >= p.planes || m > (in_square && kUnpacks ? p.degrees - 1 : l)) {
      return -1;
    }
    return in_square ? (plane * p.degrees + l) * p.degrees + m
                     : (triangle_size(l) + m) * p.planes + plane;
  };
  float2 values[kRowsOfWarp]{};
#pragma unroll
  for (int i = 0; i < kRowsOfWarp; ++i) {
    if (const int64_t from = place(!kUnpacks, warp_id() + i * kWarps); from >= 0) {
      values[i] = __ldg(reinterpret_cast<const float2*>(p.in) + from);
    }
  }
  const float factor = p.by_degree != nullptr ? p.by_degree[l] : 1;
#pragma unroll
  for (int i = 0; i < kRowsOfWarp; ++i) {
    tile[warp_id() + i * kWarps][lane_id()] = {values[i].x * factor, values[i].y * factor};
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRowsOfWarp; ++i) {
    if (const int64_t to = place(kUnpacks, warp_id() + i * kWarps); to >= 0) {
      reinterpret_cast<float2*>(p.out)[to] = tile[lane_id()][warp_id() + i * kWarps];
    }
  }
}

}  // namespace

void run(const TriangleParams& params, const kernel::CudaContext& context) {
  const int64_t order_tiles = kernel::ceil_div(params.degrees, kWarpSize);
  const auto plane_tiles = kernel::ceil_div<int64_t>(params.planes, kWarpSize);
  kernel::cuda::launch(params.unpacks ? move_triangle<true> : move_triangle<false>,
                       order_tiles * plane_tiles * params.degrees, kWarps * kWarpSize, context,
                       params, static_cast<unsigned>(order_tiles),
                       static_cast<unsigned>(plane_tiles));
}

}  // namespace offgrid::sphere
