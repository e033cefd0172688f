#include "core/kernel_log.h"

#include <atomic>
#include <mutex>
#include <set>

#include <c10/util/Exception.h>

#if OFFGRID_CUDA
#include <c10/cuda/CUDAException.h>
#include <c10/util/Type.h>

#include "core/kernel/cuda/runtime.h"
#endif

namespace offgrid::core {
namespace {

struct LoggedKernels {
  std::atomic<bool> is_open{false};
  std::mutex mutex;
  std::set<std::string> names;
};

LoggedKernels& logged_kernels() {
  static LoggedKernels kernels;
  return kernels;
}

}  // namespace

KernelLog::KernelLog() {
  TORCH_INTERNAL_ASSERT(!logged_kernels().is_open.exchange(true), "a KernelLog exists already");
}

KernelLog::~KernelLog() {
  const std::scoped_lock lock(logged_kernels().mutex);
  logged_kernels().is_open = false;
  logged_kernels().names.clear();
}

std::vector<std::string> KernelLog::take() {
  LoggedKernels& kernels = logged_kernels();
  const std::scoped_lock lock(kernels.mutex);
  std::vector<std::string> names(kernels.names.begin(), kernels.names.end());
  kernels.names.clear();
  return names;
}

bool KernelLog::exists() { return logged_kernels().is_open.load(std::memory_order_relaxed); }

void KernelLog::record(const std::string& kernel) {
  const std::scoped_lock lock(logged_kernels().mutex);
  if (exists()) {
    logged_kernels().names.insert(kernel);
  }
}

}  // namespace offgrid::core

#if OFFGRID_CUDA
void offgrid::kernel::cuda::log_launch(const void* entry, bool has_cluster) {
  if (core::KernelLog::exists()) {
    const char* name = nullptr;
    C10_CUDA_CHECK(cudaFuncGetName(&name, entry));
    core::KernelLog::record(c10::demangle(name) + (has_cluster ? " on a cluster" : ""));
  }
}
#endif
