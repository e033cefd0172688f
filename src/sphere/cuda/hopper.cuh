// The kernels on wgmma, which are compiled for sm_90a beside the build's own architectures.
#pragma once

#include "core/kernel/cuda/launch.cuh"

namespace offgrid::sphere {

struct ChannelGemmParams;
struct LegendreParams;
struct MixParams;
struct ToeplitzParams;
struct WeightGradientParams;

// Each returns false if the card or the problem does not suit it.
bool run_sm90(const ChannelGemmParams& params, const kernel::CudaContext& context);
bool run_sm90(const LegendreParams& params, const kernel::CudaContext& context);
bool run_sm90(const MixParams& params, const kernel::CudaContext& context);
bool run_sm90(const WeightGradientParams& params, const kernel::CudaContext& context);

// This one has tables of its own, so the host asks first.
bool has_wgmma_toeplitz(const kernel::CudaContext& context);
void run_wgmma_toeplitz(const ToeplitzParams& params, const kernel::CudaContext& context);

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || !defined(__CUDA_ARCH__)
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
// The kernels are empty for other architectures, which leaves their parts unused.
#pragma nv_diag_suppress 177
#endif

// Whether the card would run this kernel's sm_90a code, which a Hopper prefers to any other.
template <class... Params>
bool runs_on_hopper(void (*entry)(Params...), const kernel::CudaContext& context) {
  cudaFuncAttributes loaded{};
  if (kernel::cuda::device_limits().has_clusters) {
    kernel::cuda::check_status(cudaFuncGetAttributes(&loaded, entry), context);
  }
  return loaded.binaryVersion == 90;
}

}  // namespace offgrid::sphere
