#include <algorithm>

#include "segment/cpu/engine.h"
#include "segment/dispatch.h"
#include "segment/elementwise.h"

namespace offgrid::segment {

void run(const GatherParams& params, const kernel::CpuContext& context) {
  dispatch(params, cpu::Engine{context});
}

void run(const ExpandParams& params, const kernel::CpuContext& context) {
  dispatch(params, cpu::Engine{context});
}

void run(const PlaceParams& params, const kernel::CpuContext& /*context*/) {
  const Segments& segments = params.segments;
  kernel::visit_bits(params.element_bytes, [&](auto element) {
    using T = decltype(element);
    T* out = static_cast<T*>(params.out);
    kernel::cpu::parallel_for(
        segments.row_offset(segments.slices, 0), cpu::kGrainElements,
        [&](int64_t begin, int64_t end) { std::fill(out + begin, out + end, T{}); });
    kernel::cpu::parallel_for(segments.group_offset(segments.slices, 0), cpu::kGrainElements,
                              [&](int64_t begin, int64_t end) {
                                for (int64_t i = begin; i < end; ++i) {
                                  place_element<T>(params, i);
                                }
                              });
  });
}

}  // namespace offgrid::segment
