// Lets a test see which kernels ran, so that it fails if a fast path is dead.
#pragma once

#include <string>
#include <vector>

namespace offgrid::core {

// Records the kernels that any thread starts while it lives. Only one may exist at a time.
class KernelLog {
 public:
  KernelLog();
  ~KernelLog();
  KernelLog(const KernelLog&) = delete;
  KernelLog& operator=(const KernelLog&) = delete;

  // The distinct kernels since the last call, sorted. A CUDA kernel is its demangled name, followed
  // by " on a cluster" if it had one. A CPU kernel is its instruction set: "avx512", "avx2" or
  // "baseline".
  static std::vector<std::string> take();

  // For launchers. `record` does nothing unless a log exists.
  static bool exists();
  static void record(const std::string& kernel);
};

}  // namespace offgrid::core
