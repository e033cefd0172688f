// The halves of the sorted reduction, in two files so that they compile side by side.
#pragma once

#include "segment/kernels.h"

namespace offgrid::segment::cuda {

void sum_sorted(const ReduceParams& params, const kernel::CudaContext& context);
void extreme_sorted(const ReduceParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::segment::cuda
