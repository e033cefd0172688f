#include "graph/reducers.h"
#include "segment/cpu/engine.h"

namespace offgrid::graph {

void run(const GatherParams& params, const kernel::CpuContext& context) {
  dispatch(params, segment::cpu::Engine{context});
}

}  // namespace offgrid::graph
