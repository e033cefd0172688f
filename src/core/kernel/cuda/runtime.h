// The few calls that cross between the kernels and the host code that wraps CUDA's runtime.
#pragma once

#include <cstdint>

#include "core/kernel/context.h"

namespace offgrid::kernel::cuda {

// These throw c10::Error, naming the op.
void check_status(int status, const CudaContext& context);
void check_grid(int64_t blocks, const CudaContext& context);
void check_shared_memory(int64_t bytes, const CudaContext& context);

// Tells core::KernelLog, if a test has one.
void log_launch(const void* entry, bool has_cluster);

// What a kernel with dynamic shared memory may declare besides, unless its BlockShape says less.
constexpr int kStaticSharedBytes = 1024;

struct DeviceLimits {
  int sm_count;
  int total_shared_bytes;  // for one block; less while small shared memory is being forced
  int shared_bytes;        // the dynamic part of that, beside kStaticSharedBytes
  bool has_clusters;       // false while portable kernels are being forced
};

// Of the current device.
DeviceLimits device_limits();

// Threads that report faults apart from each other.
constexpr int kFaultSlots = 1024;

// Finds the current device's FaultSink::claimed for each slot, which start at zero. Returns a CUDA
// status.
int claim_words_address(int** address);

}  // namespace offgrid::kernel::cuda
