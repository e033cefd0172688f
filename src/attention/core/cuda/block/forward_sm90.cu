#include "attention/core/cuda/block/forward.cuh"
#include "attention/core/cuda/block/launch_sm90.cuh"

namespace offgrid::attention {

template bool run_block_sm90(const ForwardParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::attention
