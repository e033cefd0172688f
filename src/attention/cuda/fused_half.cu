#include "attention/cuda/fused.cuh"
#include "attention/cuda/fused.h"

namespace offgrid::attention {

bool run_in_16_bits(const AttentionParams& params, const kernel::CudaContext& context) {
#if OFFGRID_HOPPER
  if (run_on_hopper(params, context)) {
    return true;
  }
#endif
  return params.arithmetic.dtype == DType::kHalf
             ? launch_depth<HalfProducts<kernel::Half>, 32, 64, 128, 256>(params, context)
             : launch_depth<HalfProducts<kernel::BFloat16>, 32, 64, 128, 256>(params, context);
}

}  // namespace offgrid::attention
