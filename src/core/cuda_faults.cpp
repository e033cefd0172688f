#include "core/cuda_faults.h"

#include <array>
#include <atomic>
#include <limits>
#include <mutex>
#include <string>

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>

#include "offgrid/runtime.h"

#include "core/faults.h"
#include "core/kernel/cuda/runtime.h"

namespace offgrid::core {
namespace {

struct DeviceFaults {
  std::mutex mutex;
  int* claimed = nullptr;
  std::atomic<kernel::FaultRecord*> record{nullptr};  // pinned, and kept until the process ends
};

constexpr int kMaxDevices = std::numeric_limits<c10::DeviceIndex>::max();

DeviceFaults& faults_of(c10::DeviceIndex device) {
  static std::array<DeviceFaults, kMaxDevices> all;
  return all.at(device);
}

void create_record(DeviceFaults& faults) {
  const std::scoped_lock lock(faults.mutex);
  if (faults.record != nullptr) {
    return;
  }
  // Allocating is otherwise refused while a graph is being captured.
  const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
  C10_CUDA_CHECK(static_cast<cudaError_t>(kernel::cuda::claim_word_address(&faults.claimed)));
  kernel::FaultRecord* record = nullptr;
  C10_CUDA_CHECK(
      cudaHostAlloc(&record, sizeof *record, cudaHostAllocMapped | cudaHostAllocPortable));
  record->op = nullptr;
  faults.record = record;
}

}  // namespace

kernel::FaultSink open_fault_sink(c10::DeviceIndex device, const char* op) {
  DeviceFaults& faults = faults_of(device);
  if (faults.record == nullptr) {
    create_record(faults);
  }
  raise_pending_fault(device);
  return {.claimed = faults.claimed, .record = faults.record, .op = op};
}

void raise_pending_fault(c10::DeviceIndex device) {
  DeviceFaults& faults = faults_of(device);
  kernel::FaultRecord* record = faults.record;
  if (record == nullptr || record->op == nullptr) {
    return;
  }
  const c10::cuda::CUDAGuard guard(device);
  if (c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None) {
    return;
  }
  const std::scoped_lock lock(faults.mutex);
  if (record->op == nullptr) {
    return;  // another thread has just reported it
  }
  // The rest of the faulty call must end before the record is reopened, or it would report again.
  C10_CUDA_CHECK(cudaDeviceSynchronize());
  const std::string message = describe(*record);
  record->op = nullptr;
  C10_CUDA_CHECK(cudaMemset(faults.claimed, 0, sizeof *faults.claimed));
  C10_CUDA_CHECK(cudaDeviceSynchronize());
  TORCH_CHECK(false, message, " (found by a CUDA kernel on device ", static_cast<int>(device),
              "; that call's outputs are unspecified)");
}

void synchronize_and_raise() {
  for (c10::DeviceIndex device = 0; device < kMaxDevices; ++device) {
    if (faults_of(device).record != nullptr) {
      const c10::cuda::CUDAGuard guard(device);
      C10_CUDA_CHECK(cudaDeviceSynchronize());
      raise_pending_fault(device);
    }
  }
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
    limits = {.processors = read(cudaDevAttrMultiProcessorCount),
              .shared_bytes = read(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kStaticSharedBytes,
              .has_clusters = read(cudaDevAttrClusterLaunch) != 0};
    known = device;
  }
  return {limits.processors, limits.shared_bytes, limits.has_clusters && !portable_kernels()};
}

}  // namespace offgrid::kernel::cuda
