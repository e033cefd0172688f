// The kinds of kernel. Each pass of each compiles in a file of its own. Those that return bool
// return false, and run nothing, for a problem that they cannot hold.
#pragma once

#include "attention/core/kernels.h"

namespace offgrid::attention {

// For AttentionParams::is_block_sparse alone. Their small tiles follow a layout closely.
template <class Params>
bool run_block_sm90(const Params& params, const kernel::CudaContext& context);
template <class Params>
bool run_block_sm80(const Params& params, const kernel::CudaContext& context);

// For every pattern but kLists, and without an InitialState or a mask of queries.
template <class T, class Params>
bool run_specialized_sm90_as(const Params& params, const kernel::CudaContext& context);
template <class Params>
bool run_specialized_sm80(const Params& params, const kernel::CudaContext& context);

// For kLists, and for kRanges with few queries.
bool run_decode(const ForwardParams& params, const kernel::CudaContext& context);

template <class Params>
void run_simt(const Params& params, const kernel::CudaContext& context);

}  // namespace offgrid::attention
