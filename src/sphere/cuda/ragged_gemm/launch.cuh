// A batch of float32 matrix products of unequal sizes, as one warp-specialized GEMM in 3xTF32.
//
// A block stays on its SM, and owns one tile of up to 96 lines by 64 complex channels after
// another. Eight producer warps stream the tiles' terms through a ring in shared memory. Each of
// eight consumer warps owns 8 channels of all the lines, and a thread one channel of two in every
// eight. So one warpgroup's loads, sums and stores run under the other's products.
#pragma once

#include "sphere/cuda/hopper.cuh"
#include "sphere/cuda/ragged_gemm/consumer.cuh"
#include "sphere/cuda/ragged_gemm/producer.cuh"

namespace offgrid::sphere::ragged {

constexpr int kThreads = 2 * kRoleWarps * kWarpSize;

template <class Config>
__global__ void __launch_bounds__(kThreads, 1)
    ragged_gemm(const __grid_constant__ typename Config::Batch batch, int count) {
  if constexpr (Config::kIsHopper && !kHasWgmma) {
    __trap();  // Hopper prefers the sm_90a code
  } else {
    extern __shared__ __align__(kernel::cuda::kSwizzleBytes) char swizzled_bytes[];
    auto& ring = *reinterpret_cast<RingState*>(swizzled_bytes + count * Config::kStageBytes);
    if (const int slot = kernel::cuda::thread_in_block(); slot < count) {
      ring.full[slot].init(kGroupWarps * kWarpSize);
      ring.empty[slot].init(kRoleWarps * kWarpSize);
    }
    __syncthreads();
    const int warp = __shfl_sync(kernel::cuda::kWholeWarp, kernel::cuda::warp_id(), 0);
    if (warp < kRoleWarps) {
      if constexpr (Config::kIsHopper) {
        kernel::cuda::setmaxnreg_dec<88>();
      }
      Producer<Config>(batch, warp).run(swizzled_bytes, count, ring);
    } else {
      if constexpr (Config::kIsHopper) {
        kernel::cuda::setmaxnreg_inc<168>();
      }
      Consumer<Config>(warp - kRoleWarps).run(swizzled_bytes, count, ring);
    }
  }
}

template <class Config>
void launch_batch(const typename Config::Batch& batch, const kernel::CudaContext& context) {
  constexpr int kRingBytes = 192 << 10;  // the loads need the rest, as their cache
  const kernel::cuda::DeviceLimits limits = kernel::cuda::device_limits();
  const int room = kernel::min(limits.shared_bytes - int{sizeof(RingState)}, kRingBytes);
  const int count = kernel::clamp(room / Config::kStageBytes, 2, kMostStages);
  int64_t tiles = 0;
  for (int size = 0; size < batch.sizes() && tiles < limits.sm_count; ++size) {
    const int2 each = count_tiles(batch.extents(size));
    tiles += int64_t{each.x} * each.y * batch.copies();
  }
  kernel::cuda::launch(ragged_gemm<Config>, kernel::min<int64_t>(tiles, limits.sm_count),
                       {kThreads, count * Config::kStageBytes + int64_t{sizeof(RingState)}},
                       context, batch, count);
}

template <bool kHopper, class Params>
void launch_products(const Params& params, const kernel::CudaContext& context) {
  visit_products(params, [&](const auto& batch) {
    using Batch = std::decay_t<decltype(batch)>;
    params.is_exact ? launch_batch<Config<Batch, true, kHopper>>(batch, context)
                    : launch_batch<Config<Batch, false, kHopper>>(batch, context);
  });
}

}  // namespace offgrid::sphere::ragged
