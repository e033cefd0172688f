#include "graph/reducers.h"
#include "segment/cuda/engine.cuh"

namespace offgrid::graph {

void run(const GatherParams& params, const kernel::CudaContext& context) {
  dispatch(params, segment::cuda::Engine{context});
}

}  // namespace offgrid::graph
