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
#define OFFGRID_TILE(n) \
  "+f"(acc[n].lane[0]), "+f"(acc[n].lane[1]), "+f"(acc[n].lane[2]), "+f"(acc[n].lane[3])
#define OFFGRID_TILES(n) \
  OFFGRID_TILE(n), OFFGRID_TILE(n + 1), OFFGRID_TILE(n + 2), OFFGRID_TILE(n + 3)
#define OFFGRID_NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define OFFGRID_NAMES_64 \
  OFFGRID_NAMES_32       \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OFFGRID_NAMES_96 \
  OFFGRID_NAMES_64       \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define OFFGRID_NAMES_128 \
  OFFGRID_NAMES_96        \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define OFFGRID_NAMES_136 OFFGRID_NAMES_128 ", %64, %65, %66, %67"
  // `operands` and `add` name the inputs, which are numbered after the accumulator.
#define OFFGRID_WGMMA(n, operands, add, ...)                                                      \
  asm volatile("{.reg .pred add; setp.ne.s32 add, " add                                           \
               ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k8.f32.tf32.tf32 {" OFFGRID_NAMES_##n \
               "}, " operands ", add, 1, 1;}"                                                     \
               : __VA_ARGS__                                                                      \
               : "r"(__float_as_uint(a.lane[0])), "r"(__float_as_uint(a.lane[1])),                \
                 "r"(__float_as_uint(a.lane[2])), "r"(__float_as_uint(a.lane[3])),                \
                 "l"(b.descriptor()), "r"(accumulates ? 1 : 0))
  if constexpr (kN == 32) {
    OFFGRID_WGMMA(32, "{%16, %17, %18, %19}, %20", "%21", OFFGRID_TILES(0));
  } else if constexpr (kN == 64) {
    OFFGRID_WGMMA(64, "{%32, %33, %34, %35}, %36", "%37", OFFGRID_TILES(0), OFFGRID_TILES(4));
  } else if constexpr (kN == 96) {
    OFFGRID_WGMMA(96, "{%48, %49, %50, %51}, %52", "%53", OFFGRID_TILES(0), OFFGRID_TILES(4),
                  OFFGRID_TILES(8));
  } else if constexpr (kN == 128) {
    OFFGRID_WGMMA(128, "{%64, %65, %66, %67}, %68", "%69", OFFGRID_TILES(0), OFFGRID_TILES(4),
                  OFFGRID_TILES(8), OFFGRID_TILES(12));
  } else {
    OFFGRID_WGMMA(136, "{%68, %69, %70, %71}, %72", "%73", OFFGRID_TILES(0), OFFGRID_TILES(4),
                  OFFGRID_TILES(8), OFFGRID_TILES(12), OFFGRID_TILE(16));
  }
  // NOLINTEND(bugprone-macro-parentheses,bugprone-branch-clone)
#undef OFFGRID_WGMMA
#undef OFFGRID_NAMES_136
#undef OFFGRID_NAMES_128
#undef OFFGRID_NAMES_96
#undef OFFGRID_NAMES_64
#undef OFFGRID_NAMES_32
#undef OFFGRID_TILES
#undef OFFGRID_TILE
}

}  // namespace offgrid::kernel::cuda
