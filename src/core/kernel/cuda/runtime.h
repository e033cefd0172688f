// The few calls that cross between the kernels and the host code that wraps CUDA's runtime.
#pragma once

#include <cstdint>

#include "core/kernel/context.h"

namespace offgrid::kernel::cuda {

// Both throw c10::Error, naming the op.
void check_status(int status, const CudaContext& context);
void check_grid(int64_t blocks, const CudaContext& context);

// Tells core::KernelLog, if a test has one.
void log_launch(const void* entry, bool has_cluster);

// What a kernel with dynamic shared memory may declare besides.
constexpr int kStaticSharedBytes = 1024;

struct DeviceLimits {
  int sm_count;
  int shared_bytes;   // dynamic, for one block
  bool has_clusters;  // false while portable kernels are being forced
};

// Of the current device.
DeviceLimits device_limits();

// Threads that report faults apart from each other.
constexpr int kFaultSlots = 1024;

// Finds the current device's FaultSink::claimed for each slot, which start at zero. Returns a CUDA
// status.
int claim_words_address(int** address);

}  // namespace offgrid::kernel::cuda
