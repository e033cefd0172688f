// The three kinds of kernel, fastest first. Each pass of each compiles in a file of its own. The
// first two return false, and run nothing, for a problem that they cannot hold.
#pragma once

#include "attention/core/kernels.h"

namespace offgrid::attention {

template <class Params>
bool run_sm90(const Params& params, const kernel::CudaContext& context);

template <class Params>
bool run_sm80(const Params& params, const kernel::CudaContext& context);

template <class Params>
void run_simt(const Params& params, const kernel::CudaContext& context);

}  // namespace offgrid::attention
