#include "sphere/cuda/ragged_gemm/launch.cuh"

namespace offgrid::sphere {
namespace {

template <class Params>
bool try_hopper(const Params& params, const kernel::CudaContext& context) {
  using AnyConfig = ragged::Config<LegendreProducts<false>, true, true>;
  cudaFuncAttributes loaded{};
  if (kernel::cuda::device_limits().has_clusters) {
    kernel::cuda::check_status(cudaFuncGetAttributes(&loaded, ragged::ragged_gemm<AnyConfig>),
                               context);
  }
  if (loaded.binaryVersion == 90) {
    ragged::launch_products</*kHopper=*/true>(params, context);
  }
  return loaded.binaryVersion == 90;
}

}  // namespace

bool run_sm90(const LegendreParams& params, const kernel::CudaContext& context) {
  return try_hopper(params, context);
}

bool run_sm90(const MixParams& params, const kernel::CudaContext& context) {
  return try_hopper(params, context);
}

}  // namespace offgrid::sphere
