// The kernel for 16 bits on Hopper. The file that instantiates it includes its `mainloop` too.
#pragma once

#include "attention/core/cuda/launchers.h"
#include "attention/core/cuda/tma_pipeline.cuh"

namespace offgrid::attention {

template <class Params, class Pipeline>
__global__ void __launch_bounds__(Pipeline::kThreads, Pipeline::kBlocksPerSm)
    attention_sm90([[maybe_unused]] const __grid_constant__ Params params,
                   [[maybe_unused]] const __grid_constant__ TensorMaps maps,
                   [[maybe_unused]] TileScheduler<Params> scheduler) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || !defined(__CUDA_ARCH__)
  if (WorkTile work{}; scheduler.find(params, blockIdx.x, work)) {
    Pipeline pipeline(params, maps, work);
    mainloop(params, work, pipeline);
  }
#else
  __trap();  // Hopper prefers the sm_90a code
#endif
}

// Returns false if TMA cannot address the operand.
inline bool describe_operand(CUtensorMap& map, const Tokens& tokens, int head_dim,
                             const Sequence& sequence, int64_t batch) {
  const cuuint64_t sizes[]{static_cast<cuuint64_t>(head_dim),
                           static_cast<cuuint64_t>(sequence.length),
                           static_cast<cuuint64_t>(sequence.heads), static_cast<cuuint64_t>(batch)};
  const int64_t strides[]{tokens.token_stride, tokens.head_stride, tokens.batch_stride};
  cuuint64_t bytes[3]{};
  for (int axis = 0; axis < 3; ++axis) {
    bytes[axis] = sizes[axis + 1] > 1 ? 2 * strides[axis] : kAccessBytes;
  }
  // TMA is not promised to broadcast.
  return bytes[0] > 0 && bytes[1] > 0 && bytes[2] > 0 &&
         encode_tensor_map(map, tokens.data, sizes, bytes, kTile);
}

template <class Params>
bool describe_operands(TensorMaps& maps, const Params& params) {
  using Role = Roles<Params>;
  for (int operand = 0; operand < 2; ++operand) {
    const int head_dim = Role::head_dim(params, operand);
    if (!describe_operand(maps.streamed[operand], Role::streamed_operand(params, operand), head_dim,
                          Role::streamed(params), params.batch) ||
        (operand < Role::kResidentOperands &&
         !describe_operand(maps.resident[operand], Role::resident_operand(params, operand),
                           head_dim, Role::resident(params), params.batch))) {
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
  launch(attention_sm90<Params, Pipeline>, scheduler.blocks(params),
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

template <class Params>
bool run_sm90(const Params& params, const kernel::CudaContext& context) {
  const DType dtype = params.arithmetic.dtype;
  if ((dtype != DType::kHalf && dtype != DType::kBFloat16) || !device_limits().has_clusters ||
      params.layout.block_size < kTile ||
      kernel::max(params.head_dim, params.head_dim_v) < kMinSm90HeadDim ||
      params.queries.length == 0 || params.keys.length == 0) {
    return false;
  }
  return dtype == DType::kHalf ? run_sm90_as<kernel::Half>(params, context)
                               : run_sm90_as<kernel::BFloat16>(params, context);
}

}  // namespace offgrid::attention
