// The only file that needs OpenMP: at::parallel_for is serial in one compiled without it.
#include "core/kernel/cpu/parallel.h"

#include <ATen/Parallel.h>

#include "offgrid/runtime.h"

namespace offgrid::kernel::cpu {

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  at::parallel_for(0, count, grain, body);
}

int thread_count() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

bool use_avx2() {
#ifdef __x86_64__
  static const bool supported = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  return supported && !portable_kernels();
#else
  return false;
#endif
}

}  // namespace offgrid::kernel::cpu
