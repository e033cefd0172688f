#pragma once

#include "graph/kernels.h"

namespace offgrid::graph::cpu {

// Runs a gather that has no scores, winners or owners. It compiles beside the others.
void sum_edges(const GatherParams& params, const kernel::CpuContext& context);

}  // namespace offgrid::graph::cpu
