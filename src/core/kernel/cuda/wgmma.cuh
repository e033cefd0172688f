// The matrix instruction of a warpgroup (four warps), which only sm_90a has. It is asynchronous.
// Each warp holds 16 rows of the accumulator, and perhaps of A, in registers, laid out as in
// mma.cuh.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/tma.cuh"
#include "core/kernel/cuda/wgmma_accumulator.cuh"

namespace offgrid::kernel::cuda {

constexpr int kWgmmaSize = 64;  // m

// An operand in shared memory, in swizzled rows as tma.cuh leaves them.
struct MatrixDescriptor {
  // `panel_bytes` lie between the panels of 64 columns, which only a transposed B crosses.
  static __device__ __forceinline__ MatrixDescriptor at(uint32_t address,
                                                        uint32_t panel_bytes = 16) {
    return {(address & 0x3ffffU) / 16 | panel_bytes / 16 << 16U};
  }
  [[nodiscard]] __device__ __forceinline__ MatrixDescriptor plus(int bytes) const {
    return {low + bytes / 16};
  }
  [[nodiscard]] __device__ __forceinline__ uint64_t descriptor() const {
    constexpr uint64_t kSwizzled128 = uint64_t{1} << 62U;
    return kSwizzled128 | uint64_t{kSwizzleBytes / 16} << 32U | low;
  }

  uint32_t low;
};

// Keeps the compiler from moving a use of these registers across the start or end of a product.
template <int kCount>
__device__ __forceinline__ void fence_operands(Lanes<float, 4> (&tiles)[kCount]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) {
    asm volatile("" : "+f"(tiles[i / 4].lane[i % 4])::"memory");
  }
}
template <int kCount>
__device__ __forceinline__ void fence_operands(Lanes<uint32_t, 4> (&steps)[kCount]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) {
    asm volatile("" : "+r"(steps[i / 4].lane[i % 4])::"memory");
  }
}

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
// Until no more than the last kUnfinished groups are running.
template <int kUnfinished>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kUnfinished) : "memory");
}

// Moves a warpgroup's registers to the block's pool, or takes them from it.
template <int kPerThread>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kPerThread));
}
template <int kPerThread>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kPerThread));
}

// m64nNk16 into N / 8 accumulator tiles. A row of `b` in shared memory runs along k, or with
// kTransposesB along n.
template <class T, int kN, bool kTransposesB, class A>
__device__ __forceinline__ void wgmma(Lanes<float, 4>* acc, const A& a, MatrixDescriptor b,
                                      bool accumulates) {
  // NOLINTBEGIN(bugprone-macro-parentheses,bugprone-branch-clone): pieces of asm, which differ
#define OFFGRID_WGMMA(type, n, add, operands, ...)                                         \
  asm volatile(                                                                            \
      "{.reg .pred add; setp.ne.s32 add, " add ", 0; wgmma.mma_async.sync.aligned.m64n" #n \
      "k16.f32." type "." type " {" OFFGRID_NAMES_##n "}, " operands ";}"                  \
      : OFFGRID_ACC_##n                                                                    \
      : "l"(b.descriptor()), "r"(accumulates ? 1 : 0), "n"(kTransposesB ? 1 : 0), __VA_ARGS__)
  // The last five name the inputs, which are numbered after the accumulator.
#define OFFGRID_WGMMA_OF(type, n, of_b, add, transposes, of_a, rest_of_a)                      \
  if constexpr (kN == n && std::is_same_v<A, MatrixDescriptor>) {                              \
    OFFGRID_WGMMA(type, n, add, of_a ", " of_b ", add, 1, 1, 0, " transposes,                  \
                  "l"(a.descriptor()));                                                        \
  } else if constexpr (kN == n) {                                                              \
    OFFGRID_WGMMA(type, n, add, "{" of_a ", " rest_of_a "}, " of_b ", add, 1, 1, " transposes, \
                  "r"(a.lane[0]), "r"(a.lane[1]), "r"(a.lane[2]), "r"(a.lane[3]));             \
  }
#define OFFGRID_WGMMA_ON(type)                                            \
  OFFGRID_WGMMA_OF(type, 32, "%16", "%17", "%18", "%19", "%20, %21, %22") \
  OFFGRID_WGMMA_OF(type, 64, "%32", "%33", "%34", "%35", "%36, %37, %38") \
  OFFGRID_WGMMA_OF(type, 96, "%48", "%49", "%50", "%51", "%52, %53, %54") \
  OFFGRID_WGMMA_OF(type, 128, "%64", "%65", "%66", "%67", "%68, %69, %70")
  static_assert(kN % 32 == 0 && kN <= 128);
  if constexpr (std::is_same_v<T, BFloat16>) {
    OFFGRID_WGMMA_ON("bf16")
  } else {
    OFFGRID_WGMMA_ON("f16")
  }
  // NOLINTEND(bugprone-macro-parentheses,bugprone-branch-clone)
#undef OFFGRID_WGMMA_ON
#undef OFFGRID_WGMMA_OF
#undef OFFGRID_WGMMA
}

}  // namespace offgrid::kernel::cuda
