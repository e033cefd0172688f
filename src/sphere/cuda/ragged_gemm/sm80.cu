#include "sphere/cuda/ragged_gemm/launch.cuh"

namespace offgrid::sphere {
namespace {

template <class Params>
void run_on_best_cores(const Params& params, const kernel::CudaContext& context) {
#if OFFGRID_HOPPER
  if (run_sm90(params, context)) {
    return;
  }
#endif
  ragged::launch_products</*kHopper=*/false>(params, context);
}

}  // namespace

void run(const LegendreParams& params, const kernel::CudaContext& context) {
  run_on_best_cores(params, context);
}

void run(const MixParams& params, const kernel::CudaContext& context) {
  run_on_best_cores(params, context);
}

}  // namespace offgrid::sphere
