#include "segment/cuda/by_result.cuh"
#include "segment/cuda/reduce.h"
#include "segment/dispatch.h"

namespace offgrid::segment {

void cuda::extreme_sorted(const ReduceParams& params, const kernel::CudaContext& context) {
  dispatch_extreme(params, EngineByResult<FirstExtreme>{{context}});
}

}  // namespace offgrid::segment
