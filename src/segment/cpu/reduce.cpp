#include "segment/cpu/engine.h"
#include "segment/cpu/reduce_by_index.h"
#include "segment/dispatch.h"

namespace offgrid::segment {
namespace {

// The engine, extended to reductions that come without an indptr.
struct SortedOrIndexed {
  kernel::CpuContext context;

  template <template <class, class> class Reducer, class T>
  void reduce(const ReduceParams& params) const {
    if (params.segments.indptr) {
      cpu::Engine{context}.reduce<Reducer, T>(params);
      return;
    }
    cpu::visit_lanes<T, true>(params.segments.width, [&](auto lanes) {
      using W = decltype(lanes);
      cpu::IndexedReduction<T, W, Reducer<T, W>>({params}, context).run();
    });
  }
};

}  // namespace

void run(const ReduceParams& params, const kernel::CpuContext& context) {
  if (params.arg != nullptr) {
    dispatch_extreme(params, SortedOrIndexed{context});
  } else {
    dispatch_sum(params, SortedOrIndexed{context});
  }
}

}  // namespace offgrid::segment
