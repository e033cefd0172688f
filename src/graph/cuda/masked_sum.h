#pragma once

#include "graph/kernels.h"

namespace offgrid::graph::cuda {

// Runs a sum with owners, or returns false if OwnedSum suits it better.
bool sum_by_masks(const GatherParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::graph::cuda
