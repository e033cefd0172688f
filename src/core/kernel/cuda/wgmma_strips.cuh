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
#define OFFGRID_TILE(n) \
  "+f"(acc[n].lane[0]), "+f"(acc[n].lane[1]), "+f"(acc[n].lane[2]), "+f"(acc[n].lane[3])
#define OFFGRID_TILES(n) OFFGRID_TILE(n), OFFGRID_TILE(n + 1), OFFGRID_TILE(n + 2)
#define OFFGRID_ACC_24 OFFGRID_TILES(0)
#define OFFGRID_ACC_48 OFFGRID_ACC_24, OFFGRID_TILES(3)
#define OFFGRID_ACC_72 OFFGRID_ACC_48, OFFGRID_TILES(6)
#define OFFGRID_ACC_96 OFFGRID_ACC_72, OFFGRID_TILES(9)
#define OFFGRID_ACC_144 OFFGRID_ACC_96, OFFGRID_TILES(12), OFFGRID_TILES(15)
#define OFFGRID_NAMES_24 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11"
#define OFFGRID_NAMES_48 \
  OFFGRID_NAMES_24 ", %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23"
#define OFFGRID_NAMES_72 \
  OFFGRID_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35"
#define OFFGRID_NAMES_96 \
  OFFGRID_NAMES_72 ", %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define OFFGRID_NAMES_144                                            \
  OFFGRID_NAMES_96                                                   \
      ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59" \
      ", %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, %70, %71"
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
#undef OFFGRID_NAMES_144
#undef OFFGRID_NAMES_96
#undef OFFGRID_NAMES_72
#undef OFFGRID_NAMES_48
#undef OFFGRID_NAMES_24
#undef OFFGRID_ACC_144
#undef OFFGRID_ACC_96
#undef OFFGRID_ACC_72
#undef OFFGRID_ACC_48
#undef OFFGRID_ACC_24
#undef OFFGRID_TILES
#undef OFFGRID_TILE
}

}  // namespace offgrid::kernel::cuda
