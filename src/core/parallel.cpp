// The only file that needs OpenMP: at::parallel_for is serial in one compiled without it.
#include "core/kernel/cpu/parallel.h"

#include <algorithm>
#include <atomic>

#include <ATen/Parallel.h>

#include "offgrid/runtime.h"

#include "core/kernel_log.h"

namespace offgrid::kernel::cpu {

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  at::parallel_for(0, count, grain, body);
}

void balanced_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  // Parts stay long, so that threads seldom fault in the same huge page.
  constexpr int64_t kPartsPerThread = 8;
  const int64_t step = std::max(grain, count / (kPartsPerThread * thread_count()));
  std::atomic<int64_t> next{0};
  at::parallel_for(0, at::divup(count, step), 1, [&](int64_t /*first*/, int64_t /*last*/) {
    for (int64_t begin = next.fetch_add(step); begin < count; begin = next.fetch_add(step)) {
      body(begin, std::min(begin + step, count));
    }
  });
}

int thread_count() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

bool use_avx2() {
#ifdef __x86_64__
  static const bool supported = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  const bool supported = false;
#endif
  const bool is_used = supported && !portable_kernels();
  if (core::KernelLog::exists()) {
    core::KernelLog::record(is_used ? "avx2" : "baseline");
  }
  return is_used;
}

}  // namespace offgrid::kernel::cpu
