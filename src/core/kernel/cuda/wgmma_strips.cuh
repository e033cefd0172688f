// wgmma on 16-bit operands for strips of 8 columns, with a B that is not swizzled.
#pragma once

#include "core/kernel/cuda/wgmma.cuh"

namespace offgrid::kernel::cuda {

// m64nNk16 into N / 8 accumulator tiles. `b` is the shared address of the first strip, and the
// others follow every kStripBytes. A strip is the registers that mma_half would take: the first of
// all 32 lanes, and then the second.
template <class T, int kN, int kStripBytes>
__device__ __forceinline__ void wgmma_strips(Lanes<float, 4> (&acc)[kN / 8],
                                             const Lanes<uint32_t, 4>& a, uint32_t b,
                                             bool accumulates) {
  static_assert(kN == 24 || kN == 48 || kN == 72 || kN == 96 || kN == 144);
  constexpr uint32_t kToSecond = kWarpSize * sizeof(uint32_t);
  const uint64_t descriptor =
      uint64_t{kStripBytes / 16} << 32U | MatrixDescriptor::at(b, kToSecond).low;
  // NOLINTBEGIN(bugprone-macro-parentheses,bugprone-branch-clone): pieces of asm, which differ
  // `operands` and `add` name the inputs, which are numbered after the accumulator.
#define OFFGRID_WGMMA(type, n, operands, add)                                         \
  if constexpr (kN == n) {                                                            \
    asm volatile("{.reg .pred add; setp.ne.s32 add, " add                             \
                 ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
                 " {" OFFGRID_NAMES_##n "}, " operands ", add, 1, 1, 0;}"             \
                 : OFFGRID_ACC_##n                                                    \
                 : "r"(a.lane[0]), "r"(a.lane[1]), "r"(a.lane[2]), "r"(a.lane[3]),    \
                   "l"(descriptor), "r"(accumulates ? 1 : 0));                        \
  }
#define OFFGRID_WGMMA_ON(type)                                \
  OFFGRID_WGMMA(type, 24, "{%12, %13, %14, %15}, %16", "%17") \
  OFFGRID_WGMMA(type, 48, "{%24, %25, %26, %27}, %28", "%29") \
  OFFGRID_WGMMA(type, 72, "{%36, %37, %38, %39}, %40", "%41") \
  OFFGRID_WGMMA(type, 96, "{%48, %49, %50, %51}, %52", "%53") \
  OFFGRID_WGMMA(type, 144, "{%72, %73, %74, %75}, %76", "%77")
  if constexpr (std::is_same_v<T, BFloat16>) {
    OFFGRID_WGMMA_ON("bf16")
  } else {
    OFFGRID_WGMMA_ON("f16")
  }
  // NOLINTEND(bugprone-macro-parentheses,bugprone-branch-clone)
#undef OFFGRID_WGMMA_ON
#undef OFFGRID_WGMMA
}

}  // namespace offgrid::kernel::cuda
