#include "segment/cuda/engine.cuh"
#include "segment/dispatch.h"
#include "segment/elementwise.h"

namespace offgrid::segment {
namespace {

// A thread owns one result of the forward pass.
template <class T>
__global__ void place_elements(const PlaceParams params, int64_t count) {
  if (const int64_t i = kernel::cuda::thread_in_grid(); i < count) {
    place_element<T>(params, i);
  }
}

}  // namespace

void run(const GatherParams& params, const kernel::CudaContext& context) {
  dispatch(params, cuda::Engine{context});
}

void run(const ExpandParams& params, const kernel::CudaContext& context) {
  dispatch(params, cuda::Engine{context});
}

void run(const PlaceParams& params, const kernel::CudaContext& context) {
  const Segments& segments = params.segments;
  const int64_t count = segments.group_offset(segments.slices, 0);
  kernel::visit_bits(params.element_bytes, [&](auto element) {
    using T = decltype(element);
    kernel::cuda::fill_zero(static_cast<T*>(params.out), segments.row_offset(segments.slices, 0),
                            context);
    kernel::cuda::launch(place_elements<T>, kernel::ceil_div<int64_t>(count, cuda::kThreads),
                         cuda::kThreads, context, params, count);
  });
}

}  // namespace offgrid::segment
