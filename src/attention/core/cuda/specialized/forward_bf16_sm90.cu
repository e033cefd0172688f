#include "attention/core/cuda/specialized/forward.cuh"
#include "attention/core/cuda/specialized/launch.cuh"

namespace offgrid::attention {

template bool run_specialized_sm90_as<kernel::BFloat16>(const ForwardParams& params,
                                                        const kernel::CudaContext& context);

}  // namespace offgrid::attention
