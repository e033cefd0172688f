// 3xFP16: products of float32 accuracy from three float16 instructions, where TF32 needs six. Each
// operand is a high and a low float16 part. B is split and scaled beforehand, and each row of A is
// scaled by its own largest term, so the error is that of float32, plus 2^-39 of that term. This
// suits neighbouring cells of one field, but not a sum over channels.
#pragma once

#include <cstdint>

#include "core/kernel/cuda/fragments.cuh"

namespace offgrid::sphere {

// It has the interface of those in fragments.cuh.
struct Mma3xFp16 {
  using Element = float;
  using Sum = float;
  using Float4 = kernel::cuda::Float4;
  using Raw = kernel::cuda::RawVec4<float>;
  using Halves = kernel::cuda::MmaHalf<kernel::Half>;
  struct FragB {
    Halves::FragB high;
    Halves::FragB low;
  };
  struct FragA {
    Halves::FragA high;
    Halves::FragA low;
    float units[2];  // of the two rows
  };
  static constexpr int kInstructions = 3;
  static constexpr bool kStartsFromZero = true;
  // Sums are kept this much too small, so that the scaled weights cannot make them overflow.
  static constexpr int kHeadroomBits = 16;

  template <class Source>
  static __device__ __forceinline__ FragB frag_b(kernel::cuda::RawVec4<Source> raw) {
    return kernel::cuda::bit_cast<FragB>(raw);
  }

  template <class Source>
  static __device__ __forceinline__ FragA frag_a(kernel::cuda::RawVec4<Source> upper,
                                                 kernel::cuda::RawVec4<Source> lower) {
    return split(upper, lower, largest_of_rows(largest(upper), largest(lower)));
  }

  // A lane's largest magnitude.
  static __device__ __forceinline__ float largest(Raw raw) {
    const auto vec4 = kernel::cuda::bit_cast<Float4>(raw);
    return fmaxf(fmaxf(fabsf(vec4.lane[0]), fabsf(vec4.lane[1])),
                 fmaxf(fabsf(vec4.lane[2]), fabsf(vec4.lane[3])));
  }

  // Each row's largest over its lanes, cut to bfloat16 so that both share their shuffles.
  static __device__ __forceinline__ uint32_t largest_of_rows(float upper, float lower) {
    using kernel::cuda::bit_cast;
    uint32_t both = __byte_perm(__float_as_uint(upper), __float_as_uint(lower), 0x7632);
#pragma unroll
    for (int bit = 1; bit < kernel::kVec4; bit *= 2) {
      const uint32_t other = __shfl_xor_sync(kernel::cuda::kWholeWarp, both, bit);
      both = bit_cast<uint32_t>(
          __hmax2(bit_cast<__nv_bfloat162>(both), bit_cast<__nv_bfloat162>(other)));
    }
    return both;
  }

  // Steps that are split for the same `both` can be added up before they are joined.
  static __device__ __forceinline__ FragA split(Raw upper, Raw lower, uint32_t both) {
    using kernel::cuda::bit_cast;
    constexpr uint32_t kOne = 1U << 23U;  // in a float's exponent
    constexpr uint32_t kTop = 14;  // float16's highest exponent that cannot round to infinity
    const Float4 rows[]{bit_cast<Float4>(upper), bit_cast<Float4>(lower)};
    FragA result;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t exponent =
          max((row == 0 ? both << 16U : both) & 0xffU * kOne, (1 + kTop + kHeadroomBits) * kOne);
      const float scale = __uint_as_float((2 * 127 + kTop) * kOne - exponent);
      result.units[row] = __uint_as_float(exponent - (kTop + kHeadroomBits) * kOne);
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        const float2 scaled{rows[row].lane[2 * pair] * scale, rows[row].lane[2 * pair + 1] * scale};
        const __half2 high = __float22half2_rn(scaled);
        result.high.lane[2 * pair + row] = bit_cast<uint32_t>(high);
        result.low.lane[2 * pair + row] = kernel::cuda::round_pair<kernel::Half>(
            scaled.x - __low2float(high), scaled.y - __high2float(high));
      }
    }
    return result;
  }

  static __device__ __forceinline__ void issue(int instruction, Float4& acc, const FragA& a,
                                               const FragB& b) {
    Halves::issue(0, acc, instruction == 0 ? a.low : a.high, instruction == 1 ? b.low : b.high);
  }

  static __device__ __forceinline__ Float4 joined(const Float4& acc, const Float4& step,
                                                  const FragA& a) {
    return Float4::generate([&](int i) { return fmaf(step.lane[i], a.units[i / 2], acc.lane[i]); });
  }
};

}  // namespace offgrid::sphere
