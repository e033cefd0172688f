#include "attention/core/cuda/forward.cuh"
#include "attention/core/cuda/launch_sm90.cuh"

namespace offgrid::attention {

template bool run_sm90(const ForwardParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::attention
