#include "sphere/cuda/ragged_gemm/launch.cuh"

namespace offgrid::sphere {
namespace {

template <class Params>
bool try_hopper(const Params& params, const kernel::CudaContext& context) {
  using AnyConfig = ragged::Config<LegendreProducts<false>, true, true>;
  if (!runs_on_hopper(ragged::ragged_gemm<AnyConfig>, context)) {
    return false;
  }
  ragged::launch_products</*kHopper=*/true>(params, context);
  return true;
}

}  // namespace

bool run_sm90(const LegendreParams& params, const kernel::CudaContext& context) {
  return try_hopper(params, context);
}

bool run_sm90(const MixParams& params, const kernel::CudaContext& context) {
  return try_hopper(params, context);
}

}  // namespace offgrid::sphere
