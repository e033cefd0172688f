#include "core/cuda_faults.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <iostream>
#include <limits>
#include <memory>
#include <mutex>
#include <string>

#include <ATen/record_function.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/autograd/function.h>

#include "offgrid/runtime.h"

#include "core/faults.h"
#include "core/kernel/cuda/runtime.h"

namespace offgrid::core {
namespace {

using kernel::cuda::kFaultSlots;

struct Slot {
  std::atomic<uint64_t> thread{0};  // its last user
  std::atomic<bool> is_owed{false};
  std::string owed;  // a fault that only another thread has thrown so far
};

// Kept until the process ends.
struct DeviceFaults {
  std::mutex mutex;
  int* claimed = nullptr;
  kernel::FaultRecord* records = nullptr;  // pinned
  std::array<Slot, kFaultSlots> slots;
};

constexpr int kMaxDevices = std::numeric_limits<c10::DeviceIndex>::max();

std::atomic<DeviceFaults*>& faults_of(c10::DeviceIndex device) {
  static std::array<std::atomic<DeviceFaults*>, kMaxDevices> all{};
  return all.at(device);
}

template <class Visit>
void for_each_used_device(const Visit& visit) {
  for (c10::DeviceIndex device = 0; device < kMaxDevices; ++device) {
    if (auto* faults = faults_of(device).load(); faults != nullptr) {
      visit(device, *faults);
    }
  }
}

std::string message_of(const kernel::FaultRecord& record, c10::DeviceIndex device) {
  return c10::str(describe(record), " (found by a CUDA kernel on device ", static_cast<int>(device),
                  "; that call's outputs are unspecified)");
}

// The program's results may be wrong, and no call is left to say so.
void fail_on_unreported_faults() {
  bool has_failed = false;
  for_each_used_device([&](c10::DeviceIndex device, const DeviceFaults& faults) {
    // Resetting the device frees the records, and a forked child has none.
    cudaPointerAttributes memory{};
    if (cudaPointerGetAttributes(&memory, faults.records) != cudaSuccess ||
        memory.type != cudaMemoryTypeHost) {
      return;
    }
    for (int slot = 0; slot < kFaultSlots; ++slot) {
      if (faults.records[slot].op != nullptr) {
        std::cerr << "offgrid: " << message_of(faults.records[slot], device) << '\n';
        has_failed = true;
      }
    }
  });
  if (has_failed) {
    // Called from an exit handler, glibc's exit runs the remaining ones and flushes all files.
    std::exit(EXIT_FAILURE);  // NOLINT(concurrency-mt-unsafe)
  }
}

DeviceFaults& create_records(c10::DeviceIndex device) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (faults_of(device) == nullptr) {
    auto faults = std::make_unique<DeviceFaults>();
    // Allocating is otherwise refused while a graph is being captured.
    const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    C10_CUDA_CHECK(static_cast<cudaError_t>(kernel::cuda::claim_words_address(&faults->claimed)));
    C10_CUDA_CHECK(cudaHostAlloc(&faults->records, kFaultSlots * sizeof *faults->records,
                                 cudaHostAllocMapped | cudaHostAllocPortable));
    std::uninitialized_value_construct_n(faults->records, kFaultSlots);
    faults_of(device) = faults.release();
    // After CUDA's own handler, so that it runs before it.
    [[maybe_unused]] static const int status = std::atexit(fail_on_unreported_faults);
  }
  return *faults_of(device);
}

// A slot's owner takes all that it holds. Any other thread leaves a copy.
void raise_from_slot(c10::DeviceIndex device, DeviceFaults& faults, uint64_t number,
                     bool is_owner) {
  kernel::FaultRecord& record = faults.records[number];
  Slot& slot = faults.slots.at(number);
  if (record.op == nullptr && !(is_owner && slot.is_owed)) {
    return;
  }
  const c10::cuda::CUDAGuard guard(device);
  if (c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None) {
    return;
  }
  const std::scoped_lock lock(faults.mutex);
  std::string message = is_owner && slot.is_owed.exchange(false) ? slot.owed : "";
  if (record.op != nullptr) {
    // The rest of the faulty call must end before the record is reopened, or it would report again.
    C10_CUDA_CHECK(cudaDeviceSynchronize());
    message = message.empty() ? message_of(record, device) : message;
    record.op = nullptr;
    C10_CUDA_CHECK(cudaMemset(faults.claimed + number, 0, sizeof *faults.claimed));
    C10_CUDA_CHECK(cudaDeviceSynchronize());
    slot.owed = message;
    slot.is_owed = !is_owner;
  }
  TORCH_CHECK(message.empty(), message);
}

}  // namespace

uint64_t calling_thread() {
  const auto node = torch::autograd::get_current_node();
  return node != nullptr ? node->thread_id() : at::RecordFunction::currentThreadId();
}

kernel::FaultSink open_fault_sink(c10::DeviceIndex device, const char* op) {
  DeviceFaults* known = faults_of(device);
  DeviceFaults& faults = known != nullptr ? *known : create_records(device);
  const uint64_t thread = calling_thread();
  const uint64_t number = thread % kFaultSlots;
  if (Slot& slot = faults.slots.at(number); slot.thread != thread) {
    slot.thread = thread;
    slot.is_owed = false;
  }
  raise_from_slot(device, faults, number, /*is_owner=*/true);
  return {.claimed = faults.claimed + number, .record = faults.records + number, .op = op};
}

void raise_pending_fault(c10::DeviceIndex device, uint64_t thread) {
  if (DeviceFaults* faults = faults_of(device); faults != nullptr) {
    raise_from_slot(device, *faults, thread % kFaultSlots, /*is_owner=*/true);
  }
}

void raise_pending_fault(uint64_t thread) {
  for_each_used_device([&](c10::DeviceIndex device, const DeviceFaults& /*faults*/) {
    raise_pending_fault(device, thread);
  });
}

void raise_any_fault() {
  raise_pending_fault(calling_thread());
  for_each_used_device([](c10::DeviceIndex device, DeviceFaults& faults) {
    for (uint64_t number = 0; number < kFaultSlots; ++number) {
      raise_from_slot(device, faults, number, /*is_owner=*/false);
    }
  });
}

void synchronize_and_raise() {
  for_each_used_device([](c10::DeviceIndex device, const DeviceFaults& /*faults*/) {
    const c10::cuda::CUDAGuard guard(device);
    C10_CUDA_CHECK(cudaDeviceSynchronize());
  });
  raise_any_fault();
}

}  // namespace offgrid::core

namespace offgrid::kernel::cuda {

void check_status(int status, const CudaContext& context) {
  if (status != cudaSuccess) {
    cudaGetLastError();  // or the next launch would report it again
  }
  TORCH_CHECK(status == cudaSuccess, context.faults.op,
              ": CUDA error: ", cudaGetErrorString(static_cast<cudaError_t>(status)));
}

void check_grid(int64_t blocks, const CudaContext& context) {
  TORCH_CHECK(blocks <= std::numeric_limits<int32_t>::max(), context.faults.op,
              ": the input is too large: it needs ", blocks, " thread blocks");
}

DeviceLimits device_limits() {
  thread_local c10::DeviceIndex known = -1;
  thread_local DeviceLimits limits{};
  if (const c10::DeviceIndex device = c10::cuda::current_device(); device != known) {
    const auto read = [&](cudaDeviceAttr attribute) {
      int value = 0;
      C10_CUDA_CHECK(cudaDeviceGetAttribute(&value, attribute, device));
      return value;
    };
    limits = {.sm_count = read(cudaDevAttrMultiProcessorCount),
              .total_shared_bytes = read(cudaDevAttrMaxSharedMemoryPerBlockOptin),
              .has_clusters = read(cudaDevAttrClusterLaunch) != 0};
    known = device;
  }
  constexpr int kSmallShared = 99 << 10;
  const int shared = small_shared_memory() ? std::min(limits.total_shared_bytes, kSmallShared)
                                           : limits.total_shared_bytes;
  return {.sm_count = limits.sm_count,
          .total_shared_bytes = shared,
          .shared_bytes = shared - kStaticSharedBytes,
          .has_clusters = limits.has_clusters && !portable_kernels()};
}

void check_shared_memory(int64_t bytes, const CudaContext& context) {
  const int limit = device_limits().total_shared_bytes;
  TORCH_CHECK(bytes <= limit, context.faults.op, ": a kernel needs ", bytes,
              " bytes of shared memory, but this GPU has ", limit);
}

}  // namespace offgrid::kernel::cuda
