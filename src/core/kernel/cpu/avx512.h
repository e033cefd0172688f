// The lane policy for code under with_avx512: 16 lanes that are summed as floats.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "core/kernel/cpu/parallel.h"
#include "core/kernel/cpu/simd.h"

namespace offgrid::kernel::cpu {

struct Avx512 : Simd<16> {
#ifdef __x86_64__
  template <class A>
  static Pack<float> splat(A value) {
    Pack<float> pack;
    broadcast(&pack, value);
    return pack;
  }

  template <class A, class T>
  static Pack<A> widen(Raw<T> raw) {
    if constexpr (kIsHalfWidth<T>) {
      Pack<A> pack;
      to_floats<T>(&pack, &raw);
      return pack;
    } else {
      return raw;
    }
  }

  template <class A, class T>
  static Pack<A> load(const T* source) {
    return widen<A, T>(fetch(source));
  }

  template <class T>
  static void store(T* target, Pack<float> pack) {
    if constexpr (kIsHalfWidth<T>) {
      from_floats(target, &pack);
    } else {
      put(target, pack);
    }
  }

 private:
  // The conversions take this mask, since g++ 12 warns of an undefined operand in those without.
  static constexpr __mmask16 kAll = 0xffff;

  // Packs go by address, as in Avx2.
  OFFGRID_AVX512 static void broadcast(void* pack, float value) {
    _mm512_storeu_ps(pack, _mm512_set1_ps(value));
  }

  template <class T>
  OFFGRID_AVX512 static void to_floats(void* pack, const void* raw) {
    const __m256i bits = _mm256_loadu_si256(static_cast<const __m256i*>(raw));
    if constexpr (std::is_same_v<T, Half>) {
      _mm512_storeu_ps(pack, _mm512_maskz_cvtph_ps(kAll, bits));
    } else {
      _mm512_storeu_si512(
          pack, _mm512_maskz_slli_epi32(kAll, _mm512_maskz_cvtepu16_epi32(kAll, bits), 16));
    }
  }

  template <class T>
  OFFGRID_AVX512 static void from_floats(T* target, const void* pack) {
    const __m512 values = _mm512_loadu_ps(pack);
    if constexpr (std::is_same_v<T, Half>) {
      _mm256_storeu_epi16(target, _mm512_maskz_cvtps_ph(kAll, values, _MM_FROUND_TO_NEAREST_INT));
    } else {
      const auto bits = __builtin_bit_cast(Pack<uint32_t>, values);
      const auto rounded =
          __builtin_bit_cast(__m512i, (bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U);
      const __mmask16 is_nan = _mm512_cmp_ps_mask(values, values, _CMP_UNORD_Q);
      _mm256_storeu_epi16(target, _mm512_maskz_cvtepi32_epi16(
                                      kAll, _mm512_mask_set1_epi32(rounded, is_nan, 0x7fc0)));
    }
  }
#endif
};

}  // namespace offgrid::kernel::cpu
