// The matrix instruction of a warpgroup (four warps), which only sm_90a has. It is asynchronous.
// Each warp holds 16 rows of the accumulator, and perhaps of A, in registers, laid out as in
// mma.cuh.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/tma.cuh"

namespace offgrid::kernel::cuda {

constexpr int kWgmmaSize = 64;  // m and n

// An operand in shared memory, in swizzled rows as tma.cuh leaves them.
struct MatrixDescriptor {
  static __device__ __forceinline__ MatrixDescriptor at(uint32_t address) {
    return {(address & 0x3ffffU) / 16 | 1U << 16U};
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

// m64n64k16 into eight accumulator tiles. A row of `b` in shared memory runs along k, or with
// kTransposesB along n.
template <class T, bool kTransposesB, class A>
__device__ __forceinline__ void wgmma(Lanes<float, 4>* acc, const A& a, MatrixDescriptor b,
                                      bool accumulates) {
#define OFFGRID_TILE(n) \
  "+f"(acc[n].lane[0]), "+f"(acc[n].lane[1]), "+f"(acc[n].lane[2]), "+f"(acc[n].lane[3])
#define OFFGRID_WGMMA(type, operands, ...)                                                         \
  asm volatile(                                                                                    \
      "{.reg .pred add; setp.ne.s32 add, %33, 0; "                                                 \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                                  \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, "              \
      "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " operands ";}" \
      : OFFGRID_TILE(0), OFFGRID_TILE(1), OFFGRID_TILE(2), OFFGRID_TILE(3), OFFGRID_TILE(4),       \
        OFFGRID_TILE(5), OFFGRID_TILE(6), OFFGRID_TILE(7)                                          \
      : "l"(b.descriptor()), "r"(accumulates ? 1 : 0), "n"(kTransposesB ? 1 : 0), __VA_ARGS__)
#define OFFGRID_WGMMA_ON(type)                                                       \
  if constexpr (std::is_same_v<A, MatrixDescriptor>) {                               \
    OFFGRID_WGMMA(type, "%35, %32, add, 1, 1, 0, %34", "l"(a.descriptor()));         \
  } else {                                                                           \
    OFFGRID_WGMMA(type, "{%35, %36, %37, %38}, %32, add, 1, 1, %34", "r"(a.lane[0]), \
                  "r"(a.lane[1]), "r"(a.lane[2]), "r"(a.lane[3]));                   \
  }
  // NOLINTBEGIN(bugprone-branch-clone): the asm differs
  if constexpr (std::is_same_v<T, BFloat16>) {
    OFFGRID_WGMMA_ON("bf16")
  } else {
    OFFGRID_WGMMA_ON("f16")
  }
  // NOLINTEND(bugprone-branch-clone)
#undef OFFGRID_WGMMA_ON
#undef OFFGRID_WGMMA
#undef OFFGRID_TILE
}

}  // namespace offgrid::kernel::cuda
