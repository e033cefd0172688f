// Spellings that let one header hold code for both the CPU and the CUDA kernels.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define OFFGRID_KERNEL_FN __device__ __forceinline__
#define OFFGRID_SHARED_FN __host__ __device__ __forceinline__
#define OFFGRID_UNROLL _Pragma("unroll")
#define OFFGRID_NO_UNROLL _Pragma("unroll 1")
#else
#define OFFGRID_KERNEL_FN inline
#define OFFGRID_SHARED_FN inline
#define OFFGRID_UNROLL
#define OFFGRID_NO_UNROLL
#endif

namespace offgrid::kernel {

template <class T>
OFFGRID_SHARED_FN constexpr T ceil_div(T count, T step) {
  return (count + step - 1) / step;
}

// std::min and its kin are host functions, and CPU kernels cannot count on cuda::std.
template <class T>
OFFGRID_SHARED_FN constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
OFFGRID_SHARED_FN constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
OFFGRID_SHARED_FN constexpr T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

// The place of the lowest bit that is set. On CUDA it is -1 if there is none.
OFFGRID_KERNEL_FN int lowest_bit(uint32_t bits) {
#ifdef __CUDACC__
  return __ffs(static_cast<int>(bits)) - 1;
#else
  return __builtin_ctz(bits);
#endif
}

// Starts moving a cache line toward the processor.
OFFGRID_KERNEL_FN void prefetch(const void* address) {
#ifdef __CUDACC__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#else
  __builtin_prefetch(address);
  asm volatile("");  // g++ deletes a loop that only prefetches
#endif
}

// True for 0 <= value < bound, in one comparison.
OFFGRID_SHARED_FN constexpr bool in_range(int64_t value, int64_t bound) {
  return static_cast<uint64_t>(value) < static_cast<uint64_t>(bound);
}

}  // namespace offgrid::kernel
