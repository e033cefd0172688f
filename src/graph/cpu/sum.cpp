#include "graph/cpu/sum.h"

#include <algorithm>

#include "graph/cpu/summed_rows.h"
#include "segment/cpu/engine.h"

namespace offgrid::graph::cpu {

void sum_edges(const GatherParams& params, const kernel::CpuContext& context) {
  kernel::visit_floating(params.dtype, [&]<class T>(T /*element*/) {
    const int64_t widest = std::min(params.segments.width, params.segments.widest_pack);
    segment::cpu::visit_sum_lanes<T>(widest, [&]<class W>(W /*lanes*/) {
      segment::cpu::Engine{context}.reduce_with<W, SummedRows<T, W>>(WeightedSum<T, W>{{params}});
    });
  });
}

}  // namespace offgrid::graph::cpu
