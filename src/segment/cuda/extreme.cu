#include "segment/cuda/engine.cuh"
#include "segment/cuda/reduce.h"
#include "segment/dispatch.h"

namespace offgrid::segment {

void cuda::extreme_sorted(const ReduceParams& params, const kernel::CudaContext& context) {
  dispatch_extreme(params, Engine{context});
}

}  // namespace offgrid::segment
