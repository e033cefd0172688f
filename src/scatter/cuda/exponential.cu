#include "scatter/exponential.h"
#include "segment/cuda/engine.cuh"

namespace offgrid::scatter {

void run(const ExponentialParams& params, const kernel::CudaContext& context) {
  dispatch(params, segment::cuda::Engine{context});
}

}  // namespace offgrid::scatter
