// The tensor core kernels, in files that compile side by side. Each returns false, and runs
// nothing, for a problem that it cannot hold.
#pragma once

#include "attention/kernels.h"

namespace offgrid::attention {

bool run_on_hopper(const AttentionParams& params, const kernel::CudaContext& context);
bool run_in_16_bits(const AttentionParams& params, const kernel::CudaContext& context);
bool run_in_float32(const AttentionParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::attention
