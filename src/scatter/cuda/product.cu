#include "scatter/product.h"
#include "segment/cuda/engine.cuh"

namespace offgrid::scatter {

void run(const ProductParams& params, const kernel::CudaContext& context) {
  dispatch(params, segment::cuda::Engine{context});
}

}  // namespace offgrid::scatter
