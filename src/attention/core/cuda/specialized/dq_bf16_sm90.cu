#include "attention/core/cuda/specialized/backward.cuh"
#include "attention/core/cuda/specialized/launch.cuh"

namespace offgrid::attention {

template bool run_specialized_sm90_as<kernel::BFloat16>(const DqParams& params,
                                                        const kernel::CudaContext& context);

}  // namespace offgrid::attention
