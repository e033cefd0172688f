#include "scatter/deviation.h"

#include "segment/cpu/engine.h"

namespace offgrid::scatter {

void run(const DeviationParams& params, const kernel::CpuContext& context) {
  dispatch(params, segment::cpu::Engine{context});
}

}  // namespace offgrid::scatter
