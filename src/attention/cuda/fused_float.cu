#include "attention/cuda/fused.cuh"
#include "attention/cuda/fused.h"

namespace offgrid::attention {

bool run_in_float32(const AttentionParams& params, const kernel::CudaContext& context) {
  return params.arithmetic.exact ? launch_depth<FloatProducts<true>, 64, 128>(params, context)
                                 : launch_depth<FloatProducts<false>, 64, 128>(params, context);
}

}  // namespace offgrid::attention
