#pragma once

#include "attention/mra/kernels.h"

namespace offgrid::attention {

// False, with nothing done, unless a head's table fits in the registers of one block.
bool select_if_small(const SelectParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::attention
