// The lane policy for code under with_avx2. It converts 16-bit values with instructions that the
// compiler does not find in Simd's portable arithmetic.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "core/kernel/cpu/parallel.h"
#include "core/kernel/cpu/simd.h"

namespace offgrid::kernel::cpu {

template <int kCount>
struct Avx2 : Simd<kCount> {
#ifdef __x86_64__
  using Portable = Simd<kCount>;
  template <class A>
  using Pack = typename Portable::template Pack<A>;

  template <class A>
  static Pack<A> splat(A value) {
    if constexpr (kCount == 8 && std::is_same_v<A, float>) {
      Pack<A> pack;
      broadcast(&pack, value);
      return pack;
    } else {
      return Portable::splat(value);
    }
  }

  template <class A, class T>
  static Pack<A> widen(typename Portable::template Raw<T> raw) {
    if constexpr (std::is_same_v<T, Half>) {
      Pack<A> pack;
      from_halves(&pack, &raw);
      return pack;
    } else {
      return Portable::template widen<A, T>(raw);
    }
  }

  template <class A, class T>
  static Pack<A> load(const T* source) {
    return widen<A, T>(Portable::fetch(source));
  }

  template <class T, class P>
  static void store(T* target, P pack) {
    if constexpr (std::is_same_v<T, Half>) {
      to_halves(target, &pack);
    } else if constexpr (std::is_same_v<T, BFloat16> && kCount == 8) {
      to_bfloat16s(target, &pack);
    } else {
      Portable::store(target, pack);
    }
  }

 private:
  // Packs go by address, since callers that are not inlined would pass them in other registers.
  OFFGRID_AVX2 static void broadcast(void* pack, float value) {
    _mm256_storeu_ps(static_cast<float*>(pack), _mm256_set1_ps(value));
  }

  OFFGRID_AVX2 static void from_halves(void* pack, const void* halves) {
    if constexpr (kCount == 8) {
      _mm256_storeu_ps(static_cast<float*>(pack),
                       _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(halves))));
    } else {
      int64_t bits = 0;
      std::memcpy(&bits, halves, kCount * sizeof(Half));
      const __m128 values = _mm_cvtph_ps(_mm_cvtsi64_si128(bits));
      std::memcpy(pack, &values, kCount * sizeof(float));
    }
  }

  OFFGRID_AVX2 static void to_halves(void* halves, const void* pack) {
    const auto* values = static_cast<const float*>(pack);
    if constexpr (kCount == 8) {
      _mm_storeu_si128(static_cast<__m128i*>(halves),
                       _mm256_cvtps_ph(_mm256_loadu_ps(values), _MM_FROUND_TO_NEAREST_INT));
    } else {
      const __m128 wide =
          kCount == 4 ? _mm_loadu_ps(values) : _mm_setr_ps(values[0], values[kCount - 1], 0, 0);
      const int64_t bits = _mm_cvtsi128_si64(_mm_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT));
      std::memcpy(halves, &bits, kCount * sizeof(Half));
    }
  }

  // A comparison's ones are themselves a NaN.
  OFFGRID_AVX2 static void to_bfloat16s(void* target, const void* pack) {
    using Words = typename Simd<8>::template Pack<uint32_t>;
    const __m256 values = _mm256_loadu_ps(static_cast<const float*>(pack));
    const auto bits = __builtin_bit_cast(Words, values);
    const auto is_nan = __builtin_bit_cast(Words, _mm256_cmp_ps(values, values, _CMP_UNORD_Q));
    const auto rounded =
        __builtin_bit_cast(__m256i, ((bits + 0x7fffU + ((bits << 15U) >> 31U)) | is_nan) >> 16U);
    _mm_storeu_si128(
        static_cast<__m128i*>(target),
        _mm_packus_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1)));
  }
#endif
};

template <class W>
constexpr bool kNeedsAvx2 = false;
template <int kCount>
constexpr bool kNeedsAvx2<Avx2<kCount>> = true;

}  // namespace offgrid::kernel::cpu
