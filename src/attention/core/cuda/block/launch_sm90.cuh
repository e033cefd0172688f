// The kernel for 16 bits on Hopper. The file that instantiates it includes its `mainloop` too.
#pragma once

#include "attention/core/cuda/block/tma_pipeline.cuh"
#include "attention/core/cuda/launchers.h"
#include "attention/core/cuda/tensor_map.cuh"
#include "core/kernel/cuda/dependent_launch.cuh"

namespace offgrid::attention {

// dK and dV fill the SMs that dQ leaves, or never needed. Their grid then has a last block that
// only waits for dQ.
template <class Params>
OFFGRID_SHARED_FN bool runs_beside_dq([[maybe_unused]] const Params& params) {
  if constexpr (Params::kPass == Pass::kDkv) {
    return params.follows_dq;
  } else {
    return false;
  }
}

template <class Params, class Pipeline>
__global__ void __launch_bounds__(Pipeline::kThreads, Pipeline::kBlocksPerSm)
    attention_sm90([[maybe_unused]] const __grid_constant__ Params params,
                   [[maybe_unused]] const __grid_constant__ TensorMaps maps,
                   [[maybe_unused]] TileScheduler<Params> scheduler) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || !defined(__CUDA_ARCH__)
  if (!runs_beside_dq(params)) {
    await_earlier_kernels();
  } else if (blockIdx.x + 1 == gridDim.x) {
    await_earlier_kernels();
    return;
  }
  if constexpr (Params::kPass == Pass::kDq) {
    release_next_kernel();
  }
  if (WorkTile work{}; scheduler.find(params, blockIdx.x, work)) {
    Pipeline pipeline(params, maps, work);
    mainloop(params, work, pipeline);
  }
#else
  __trap();  // Hopper prefers the sm_90a code
#endif
}

template <class Params>
bool describe_operands(TensorMaps& maps, const Params& params) {
  using Role = Roles<Params>;
  for (int operand = 0; operand < 2; ++operand) {
    const auto describe = [&](CUtensorMap& map, const Tokens& tokens, const Sequence& sequence) {
      return describe_operand(map, tokens, Role::head_dim(params, operand),
                              {{sequence.length, tokens.token_stride, kTile},
                               {sequence.heads, tokens.head_stride, 1},
                               {params.batch, tokens.batch_stride, 1}});
    };
    if (!describe(maps.streamed[operand], Role::streamed_operand(params, operand),
                  Role::streamed(params)) ||
        (operand < Role::kResidentOperands &&
         !describe(maps.resident[operand], Role::resident_operand(params, operand),
                   Role::resident(params)))) {
      return false;
    }
  }
  return true;
}

template <class Pipeline, class Params>
bool launch_sm90(const Params& params, const kernel::CudaContext& context) {
  // This also gives a new thread the context that describing a tensor needs.
  cudaFuncAttributes loaded{};
  check_status(cudaFuncGetAttributes(&loaded, attention_sm90<Params, Pipeline>), context);
  TensorMaps maps{};
  if (loaded.binaryVersion != 90 || Pipeline::kSharedBytes > device_limits().shared_bytes ||
      !describe_operands(maps, params)) {
    return false;
  }
  const TileScheduler<Params> scheduler(params, Pipeline::kStepTokens);
  launch_dependent(
      attention_sm90<Params, Pipeline>, scheduler.blocks(params) + (runs_beside_dq(params) ? 1 : 0),
      BlockShape{Pipeline::kThreads, Pipeline::kSharedBytes}, context, params, maps, scheduler);
  return true;
}

template <class T, class Params>
bool run_sm90_as(const Params& params, const kernel::CudaContext& context) {
  return visit_head_dim(Sm90HeadDims{}, params, [&](auto head_dim) {
    constexpr int kHeadDim = decltype(head_dim)::value;
    return params.layout.block_size == kTile
               ? launch_sm90<TmaPipeline<Params, T, kHeadDim, 1>>(params, context)
               : launch_sm90<TmaPipeline<Params, T, kHeadDim, 2>>(params, context);
  });
}

// Where blocks are too few to hide each other's waits, longer steps and a deeper pipeline are worth
// the empty half of a small head's rows.
template <class Params>
bool suits_sm90(const Params& params) {
  return kernel::max(params.head_dim, params.head_dim_v) >= kMinSm90HeadDim ||
         (params.layout.block_size == kMaxResidentTokens &&
          TileScheduler<Params>(params, kMaxResidentTokens).blocks(params) <=
              2 * device_limits().sm_count);
}

template <class Params>
bool run_block_sm90(const Params& params, const kernel::CudaContext& context) {
  const DType dtype = params.arithmetic.dtype;
  if ((dtype != DType::kHalf && dtype != DType::kBFloat16) || !device_limits().has_clusters ||
      params.layout.block_size < kTile || !suits_sm90(params) || params.queries.length == 0 ||
      params.keys.length == 0) {
    return false;
  }
  return dtype == DType::kHalf ? run_sm90_as<kernel::Half>(params, context)
                               : run_sm90_as<kernel::BFloat16>(params, context);
}

}  // namespace offgrid::attention
