// Each CUDA device's fault record, which kernels write and later host calls read.
#pragma once

#include <c10/core/Device.h>

#include "core/kernel/fault.h"

namespace offgrid::core {

// The sink of the current device. Throws first if a finished kernel left a fault there, unless the
// current stream is being captured.
kernel::FaultSink open_fault_sink(c10::DeviceIndex device, const char* op);

// Throws and clears the fault that finished kernels have left on `device`, if any.
void raise_pending_fault(c10::DeviceIndex device);

// Waits for each device that has a record, then does the same.
void synchronize_and_raise();

}  // namespace offgrid::core
