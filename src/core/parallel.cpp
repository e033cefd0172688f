// The only file that needs OpenMP: at::parallel_for is serial in one compiled without it.
#include "core/kernel/cpu/parallel.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include <ATen/Parallel.h>
#include <ATen/Version.h>

#include "offgrid/runtime.h"

#include "core/kernel_log.h"

namespace offgrid::kernel::cpu {

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  at::parallel_for(0, count, grain, body);
}

void balanced_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  // Parts stay long, so that threads seldom fault in the same huge page.
  constexpr int64_t kPartsPerThread = 8;
  const int64_t threads =
      std::min<int64_t>(thread_count(), at::divup(count, std::max<int64_t>(grain, 1)));
  if (threads <= 1) {
    parallel_for(count, count, body);
    return;
  }
  const int64_t share = at::divup(count, threads);
  const int64_t step = std::max(grain, at::divup(share, kPartsPerThread));
  // A thread starts on the share that libtorch's ops would give it, which its cache may still hold.
  struct alignas(64) Taken {
    std::atomic<int64_t> items{0};
  };
  std::vector<Taken> taken(threads);
  at::parallel_for(0, threads, 1, [&](int64_t own, int64_t /*last*/) {
    for (int64_t turn = 0; turn < threads; ++turn) {
      const int64_t owner = (own + turn) % threads;
      const int64_t end = std::min((owner + 1) * share, count);
      const auto take = [&] { return owner * share + taken[owner].items.fetch_add(step); };
      for (int64_t begin = take(); begin < end; begin = take()) {
        body(begin, std::min(begin + step, end));
      }
    }
  });
}

int thread_count() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

bool use_avx2() {
#ifdef __x86_64__
  static const bool supported = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                                __builtin_cpu_supports("f16c");
#else
  const bool supported = false;
#endif
  const bool is_used = supported && !portable_kernels();
  if (core::KernelLog::exists()) {
    core::KernelLog::record(is_used ? "avx2" : "baseline");
  }
  return is_used;
}

bool use_avx512() {
  static const bool supported = at::get_cpu_capability() == "AVX512";
  const bool is_used = supported && !portable_kernels();
  if (is_used && core::KernelLog::exists()) {
    core::KernelLog::record("avx512");
  }
  return is_used;
}

}  // namespace offgrid::kernel::cpu
