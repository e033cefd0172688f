// The passes over selected blocks, which sort the entries of the lists by block.
#pragma once

#include "attention/core/pattern.h"
#include "core/launch.h"

namespace offgrid::attention {

// Each takes the parameters that attention_params gives for kLists.
void launch_selected(core::Launch& launch, const Operands& in, const ForwardParams& params);
void launch_selected(core::Launch& launch, const Operands& in, const DqParams& params);
void launch_selected(core::Launch& launch, const Operands& in, DkvParams params);

}  // namespace offgrid::attention
