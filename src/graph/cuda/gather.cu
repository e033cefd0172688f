#include "graph/cuda/masked_sum.h"
#include "graph/reducers.h"
#include "segment/cuda/by_result.cuh"

namespace offgrid::graph {

void run(const GatherParams& params, const kernel::CudaContext& context) {
  if (params.owners == nullptr || !cuda::sum_by_masks(params, context)) {
    dispatch(params,
             segment::cuda::EngineByResult<WeightedSum, OwnedSum, WeightedExtreme>{{context}});
  }
}

}  // namespace offgrid::graph
