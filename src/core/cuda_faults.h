// The fault records of each CUDA device, which kernels write and later host calls read. Each thread
// has its own, so a valid call never takes the report that another thread is owed.
#pragma once

#include <cstdint>

#include <c10/core/Device.h>

#include "core/kernel/fault.h"

namespace offgrid::core {

// libtorch's number for this thread, or in a backward pass for the one that ran the forward pass.
uint64_t calling_thread();

// The calling thread's sink on the current device. Throws first, as raise_pending_fault does.
kernel::FaultSink open_fault_sink(c10::DeviceIndex device, const char* op);

// Throws and clears the fault that finished kernels have left for `thread` on `device`, if any. It
// does nothing while the current stream is being captured.
void raise_pending_fault(c10::DeviceIndex device, uint64_t thread);

// The same on all devices.
void raise_pending_fault(uint64_t thread);

// The same for the calling thread, and then for any other, whose next call throws it again.
void raise_any_fault();

// Waits for each device that has records, then does the same.
void synchronize_and_raise();

}  // namespace offgrid::core
