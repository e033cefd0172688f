#include "segment/cuda/by_result.cuh"
#include "segment/cuda/reduce.h"
#include "segment/dispatch.h"

namespace offgrid::segment {

void cuda::sum_sorted(const ReduceParams& params, const kernel::CudaContext& context) {
  dispatch_sum(params, EngineByResult<Sum>{{context}});
}

}  // namespace offgrid::segment
