// Turns a kernel's fault record into an exception.
#pragma once

#include <string>
#include <string_view>

#include "core/kernel/fault.h"

namespace offgrid::core {

// A copy of `op` that lives as long as the process, since a fault outlives the call that caused it.
const char* lasting_name(std::string_view op);

std::string describe(const kernel::FaultRecord& record);

}  // namespace offgrid::core
