// wgmma on TF32, which takes only a B whose rows in shared memory run along k.
#pragma once

#include "core/kernel/cuda/wgmma.cuh"

namespace offgrid::kernel::cuda {

// m64nNk8 into N / 8 accumulator tiles. `a` is laid out as for mma_tf32.
template <int kN>
__device__ __forceinline__ void wgmma_tf32(Lanes<float, 4> (&acc)[kN / 8], const Lanes<float, 4>& a,
                                           MatrixDescriptor b, bool accumulates) {
  static_assert(kN == 32 || kN == 64 || kN == 96 || kN == 128 || kN == 136);
  // NOLINTBEGIN(bugprone-macro-parentheses,bugprone-branch-clone): pieces of asm, which differ
  // `operands` and `add` name the inputs, which are numbered after the accumulator.
#define OFFGRID_WGMMA(n, operands, add)                                                           \
  asm volatile("{.reg .pred add; setp.ne.s32 add, " add                                           \
               ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k8.f32.tf32.tf32 {" OFFGRID_NAMES_##n \
               "}, " operands ", add, 1, 1;}"                                                     \
               : OFFGRID_ACC_##n                                                                  \
               : "r"(__float_as_uint(a.lane[0])), "r"(__float_as_uint(a.lane[1])),                \
                 "r"(__float_as_uint(a.lane[2])), "r"(__float_as_uint(a.lane[3])),                \
                 "l"(b.descriptor()), "r"(accumulates ? 1 : 0))
  if constexpr (kN == 32) {
    OFFGRID_WGMMA(32, "{%16, %17, %18, %19}, %20", "%21");
  } else if constexpr (kN == 64) {
    OFFGRID_WGMMA(64, "{%32, %33, %34, %35}, %36", "%37");
  } else if constexpr (kN == 96) {
    OFFGRID_WGMMA(96, "{%48, %49, %50, %51}, %52", "%53");
  } else if constexpr (kN == 128) {
    OFFGRID_WGMMA(128, "{%64, %65, %66, %67}, %68", "%69");
  } else {
    OFFGRID_WGMMA(136, "{%68, %69, %70, %71}, %72", "%73");
  }
  // NOLINTEND(bugprone-macro-parentheses,bugprone-branch-clone)
#undef OFFGRID_WGMMA
}

}  // namespace offgrid::kernel::cuda
