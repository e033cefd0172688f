#include "attention/core/cuda/block/backward.cuh"
#include "attention/core/cuda/block/launch_sm80.cuh"

namespace offgrid::attention {

template bool run_block_sm80(const DkvParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::attention
