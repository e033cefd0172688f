// Threads and instruction sets for CPU kernels, without libtorch's headers.
#pragma once

#include <cstdint>
#include <functional>

#ifdef __x86_64__
#define OFFGRID_AVX2 [[gnu::target("avx2,fma,f16c")]]
#define OFFGRID_AVX512 [[gnu::target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")]]
#else
#define OFFGRID_AVX2
#define OFFGRID_AVX512
#endif

namespace offgrid::kernel::cpu {

// Calls body(begin, end) on disjoint parts of [0, count), of `grain` or more items each, on
// libtorch's intra-op threads.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

// The same in smaller parts, which threads take as they become free.
void balanced_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

int thread_count();

// Whether the processor has AVX2, FMA and F16C, and portable kernels are not being forced.
bool use_avx2();

// Likewise for AVX-512 F, BW, DQ and VL, unless ATEN_CPU_CAPABILITY keeps libtorch from them.
bool use_avx512();

// The wrappers inline all that `body` calls, so one source serves every instruction set and no
// AVX copy of an inline function can reach the linker.
template <class Body>
[[gnu::flatten, gnu::noinline]] void with_baseline(const Body& body) {
  body();
}

template <class Body>
OFFGRID_AVX2 [[gnu::flatten, gnu::noinline]] void with_avx2(const Body& body) {
  body();
}

template <class Body>
OFFGRID_AVX512 [[gnu::flatten, gnu::noinline]] void with_avx512(const Body& body) {
  body();
}

// Runs `body`, and all that it calls, in AVX2 if it can.
template <class Body>
void vectorised(const Body& body) {
  if (use_avx2()) {
    with_avx2(body);
  } else {
    with_baseline(body);
  }
}

}  // namespace offgrid::kernel::cpu
