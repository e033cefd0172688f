// One warp's matrix instructions, which sm_80 and newer have. Lane 4 g + t holds accumulators
// for rows g and g + 8 and columns 2 t and 2 t + 1, in that order.
#pragma once

#include <cstdint>

#include "core/kernel/cuda/lanes.cuh"

namespace offgrid::kernel::cuda {

// Tensor cores would truncate, which biases every sum.
__device__ __forceinline__ float round_to_tf32(float value) {
  uint32_t bits = 0;  // NOLINT(misc-const-correctness): the asm writes it
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return __uint_as_float(bits);
}

// Two floats as one register of T, `low` first.
template <class T>
__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  uint32_t pair = 0;                            // NOLINT(misc-const-correctness): the asm writes it
  if constexpr (std::is_same_v<T, BFloat16>) {  // NOLINT(bugprone-branch-clone): the asm differs
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// 16 x 8 by 8 x 8.
__device__ __forceinline__ void mma_tf32(Lanes<float, 4>& sum, const Lanes<float, 4>& a, float b0,
                                         float b1) {
  const auto bits = [](float value) { return __float_as_uint(value); };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum.lane[0]), "+f"(sum.lane[1]), "+f"(sum.lane[2]), "+f"(sum.lane[3])
      : "r"(bits(a.lane[0])), "r"(bits(a.lane[1])), "r"(bits(a.lane[2])), "r"(bits(a.lane[3])),
        "r"(bits(b0)), "r"(bits(b1)));
}

// 16 x 16 by 16 x 8, on pairs of Half or BFloat16.
template <class T>
__device__ __forceinline__ void mma_half(Lanes<float, 4>& sum, const Lanes<uint32_t, 4>& a,
                                         const Lanes<uint32_t, 2>& b) {
#define OFFGRID_MMA(type)                                                               \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                            \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
      : "+f"(sum.lane[0]), "+f"(sum.lane[1]), "+f"(sum.lane[2]), "+f"(sum.lane[3])      \
      : "r"(a.lane[0]), "r"(a.lane[1]), "r"(a.lane[2]), "r"(a.lane[3]), "r"(b.lane[0]), \
        "r"(b.lane[1]))
  if constexpr (std::is_same_v<T, BFloat16>) {  // NOLINT(bugprone-branch-clone): the asm differs
    OFFGRID_MMA("bf16");
  } else {
    OFFGRID_MMA("f16");
  }
#undef OFFGRID_MMA
}

// 8 x 4 by 4 x 8: one row's two sums.
__device__ __forceinline__ void mma_double(double& first, double& second, double a, double b) {
  asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
      : "+d"(first), "+d"(second)
      : "d"(a), "d"(b));
}

}  // namespace offgrid::kernel::cuda
