#include "attention/cuda/fused.h"
#include "attention/cuda/hopper.cuh"

namespace offgrid::attention {
namespace {

template <class Work>
__global__ void __launch_bounds__(Work::kThreads, Work::kBlocksAtOnce)
    fused_on_hopper([[maybe_unused]] const __grid_constant__ AttentionParams p,
                    [[maybe_unused]] const __grid_constant__ TensorMaps maps,
                    [[maybe_unused]] TaskGrid grid) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || !defined(__CUDA_ARCH__)
  if (Task task{}; grid.find<Work::kOwnsKeys>(p, blockIdx.x, task)) {
    Work(p, maps, task).run();
  }
#else
  __trap();  // Hopper prefers the sm_90a code
#endif
}

// A tensor that is absent needs no map.
bool describe(const AttentionParams& p, const Side& side, CUtensorMap (&maps)[2]) {
  const auto one = [&](CUtensorMap& map, const Tokens& tokens, int features) {
    const cuuint64_t sizes[]{static_cast<cuuint64_t>(features),
                             static_cast<cuuint64_t>(side.length),
                             static_cast<cuuint64_t>(side.heads), static_cast<cuuint64_t>(p.batch)};
    const int64_t strides[]{tokens.token_stride, tokens.head_stride, tokens.batch_stride};
    cuuint64_t bytes[3]{};
    for (int axis = 0; axis < 3; ++axis) {
      bytes[axis] = sizes[axis + 1] > 1 ? 2 * strides[axis] : kAccessBytes;
    }
    // TMA is not promised to broadcast.
    return tokens.data == nullptr || (bytes[0] > 0 && bytes[1] > 0 && bytes[2] > 0 &&
                                      encode_tensor_map(map, tokens.data, sizes, bytes, kTile));
  };
  return one(maps[0], side.first, p.depth) && one(maps[1], side.second, p.value_depth);
}

template <class Work>
bool launch_work(const AttentionParams& p, const kernel::CudaContext& context) {
  // This also gives a new thread the context that describing a tensor needs.
  cudaFuncAttributes loaded{};
  check_status(cudaFuncGetAttributes(&loaded, fused_on_hopper<Work>), context);
  TensorMaps maps{};
  if (loaded.binaryVersion != 90 ||
      !describe(p, p.queries, Work::kOwnsKeys ? maps.other : maps.own) ||
      !describe(p, p.keys, Work::kOwnsKeys ? maps.own : maps.other)) {
    return false;
  }
  const TaskGrid grid(p, Work::kThreads / kWarpSize * kTileRows);
  launch(fused_on_hopper<Work>, grid.size(p), BlockShape{Work::kThreads, Work::kSharedBytes},
         context, p, maps, grid);
  return true;
}

template <class T, int kDepth>
bool launch_depth(const AttentionParams& p, const kernel::CudaContext& context) {
  return visit_pass(p.pass, [&](auto pass) {
    constexpr Pass kPass = decltype(pass)::value;
    return p.block_size == kTile ? launch_work<HopperPass<T, kDepth, 1, kPass>>(p, context)
                                 : launch_work<HopperPass<T, kDepth, 2, kPass>>(p, context);
  });
}

}  // namespace

bool run_on_hopper(const AttentionParams& params, const kernel::CudaContext& context) {
  const int depth = kernel::max(params.depth, params.value_depth);
  if (!device_limits().has_clusters || params.block_size < kTile || depth <= 32 || depth > 128 ||
      params.queries.length == 0 || params.keys.length == 0) {
    return false;
  }
  const auto run_as = [&](auto element) {
    using T = decltype(element);
    return depth <= 64 ? launch_depth<T, 64>(params, context)
                       : launch_depth<T, 128>(params, context);
  };
  return params.arithmetic.dtype == DType::kHalf ? run_as(kernel::Half{})
                                                 : run_as(kernel::BFloat16{});
}

}  // namespace offgrid::attention
