#include "segment/cuda/clear.h"
#include "segment/cuda/map_few_groups.cuh"
#include "segment/cuda/place_sorted.cuh"
#include "segment/dispatch.h"
#include "segment/elementwise.h"

namespace offgrid::segment {
namespace {

// A thread owns one result of the forward pass.
template <class T>
__global__ void place_elements(const PlaceParams params, int64_t count) {
  kernel::cuda::take_turn();
  if (const int64_t i = kernel::cuda::thread_in_grid(); i < count) {
    place_element<T>(params, i);
  }
}

}  // namespace

void run(const GatherParams& params, const kernel::CudaContext& context) {
  if (params.arg != nullptr &&
      cuda::places_in_tiles(params.segments, static_cast<int>(params.element_bytes),
                            cuda::kPlacedBytes)) {
    kernel::visit_bits(params.element_bytes, [&](auto element) {
      cuda::place_sorted<decltype(element)>(params, context);
    });
  } else {
    dispatch(params, cuda::EngineOfGathers{{context}});
  }
}

void run(const ExpandParams& params, const kernel::CudaContext& context) {
  dispatch(params, cuda::Engine{context});
}

void run(const PlaceParams& params, const kernel::CudaContext& context) {
  const Segments& segments = params.segments;
  const int64_t count = segments.group_offset(segments.slices, 0);
  kernel::visit_bits(params.element_bytes, [&](auto element) {
    using T = decltype(element);
    cuda::clear(static_cast<T*>(params.out), segments.row_offset(segments.slices, 0), context);
    cuda::launch_dependent(place_elements<T>, kernel::ceil_div<int64_t>(count, cuda::kThreads),
                           cuda::kThreads, context, params, count);
  });
}

}  // namespace offgrid::segment
