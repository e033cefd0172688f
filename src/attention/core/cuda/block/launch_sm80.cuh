// The kernel for any GPU since Ampere. The file that instantiates it includes its `mainloop` too.
#pragma once

#include "attention/core/cuda/block/cp_async_pipeline.cuh"
#include "attention/core/cuda/launchers.h"

namespace offgrid::attention {

template <class Params, class Pipeline>
__global__ void __launch_bounds__(kMaxResidentTokens / kMmaM * kWarpSize, Pipeline::kBlocksPerSm)
    attention_sm80(const __grid_constant__ Params params, TileScheduler<Params> scheduler) {
  if (WorkTile work{}; scheduler.find(params, blockIdx.x / Pipeline::kSlices, work)) {
    work.first_feature = static_cast<int>(blockIdx.x % Pipeline::kSlices) * Pipeline::kResultWidth;
    Pipeline pipeline(params, work);
    mainloop(params, work, pipeline);
  }
}

template <class Mma, class Params, class Sizes>
bool launch_sm80(Sizes head_dims, const Params& params, const kernel::CudaContext& context) {
  return visit_head_dim(head_dims, params, [&](auto head_dim) {
    using Pipeline = CpAsyncPipeline<Params, Mma, decltype(head_dim)::value>;
    // With little shared memory, fewer warps are still far faster than no tensor cores.
    int tokens = kernel::min(params.layout.block_size, kMaxResidentTokens);
    while (tokens >= kMmaM && Pipeline::shared_bytes(tokens) > device_limits().total_shared_bytes) {
      tokens /= 2;
    }
    if (tokens < kMmaM) {
      return false;
    }
    const TileScheduler<Params> scheduler(params, tokens);
    launch(attention_sm80<Params, Pipeline>, scheduler.blocks(params) * Pipeline::kSlices,
           BlockShape{tokens / kMmaM * kWarpSize, Pipeline::shared_bytes(tokens), /*cluster=*/1,
                      /*static_bytes=*/0},
           context, params, scheduler);
    return true;
  });
}

template <class Params>
bool run_block_sm80(const Params& params, const kernel::CudaContext& context) {
  switch (params.arithmetic.dtype) {
    case DType::kHalf:
      return launch_sm80<MmaHalf<kernel::Half>>(Sm80HalfHeadDims{}, params, context);
    case DType::kBFloat16:
      return launch_sm80<MmaHalf<kernel::BFloat16>>(Sm80HalfHeadDims{}, params, context);
    case DType::kFloat:
      return params.arithmetic.exact
                 ? launch_sm80<MmaTf32<true>>(Sm80FloatHeadDims{}, params, context)
                 : launch_sm80<MmaTf32<false>>(Sm80FloatHeadDims{}, params, context);
    default:
      return false;
  }
}

}  // namespace offgrid::attention
