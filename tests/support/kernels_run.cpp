#include "support/kernels_run.h"

#include <algorithm>
#include <regex>

#if OFFGRID_HOPPER
#include <cuda_runtime_api.h>
#endif

#include "core/kernel_log.h"

namespace offgrid::test {

Names kernels_of(const std::function<void()>& action) {
  const core::KernelLog log;
  action();
  return core::KernelLog::take();
}

testing::AssertionResult has_kernel(const Names& kernels, const std::string& pattern) {
  const std::regex expression(pattern);
  const bool is_found = std::ranges::any_of(
      kernels, [&](const std::string& name) { return std::regex_search(name, expression); });
  return testing::AssertionResult(is_found)
         << "for " << pattern << ", among " << testing::PrintToString(kernels);
}

bool can_run_hopper_kernels() {
#if OFFGRID_HOPPER
  int major = 0;
  return cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0) == cudaSuccess &&
         major == 9;
#else
  return false;
#endif
}

}  // namespace offgrid::test
