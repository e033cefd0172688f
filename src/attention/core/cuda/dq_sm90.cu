#include "attention/core/cuda/backward.cuh"
#include "attention/core/cuda/launch_sm90.cuh"

namespace offgrid::attention {

template bool run_sm90(const DqParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::attention
