// The CPU's lane policy: packs of kCount values in SIMD registers, or plain scalars for one lane.
// Row arithmetic is written once against this interface and against cuda::Unrolled.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <numbers>
#include <type_traits>

#include "core/kernel/dtype.h"

namespace offgrid::kernel::cpu {

template <class A, int kCount>
struct VectorOf {
  using Type [[gnu::vector_size(sizeof(A) * kCount)]] = A;
};
template <class A>
struct VectorOf<A, 1> {
  using Type = A;
};

template <int kCount>
struct Simd {
  static constexpr int kLanes = kCount;

  template <class A>
  using Pack = typename VectorOf<A, kCount>::Type;
  // Elements as they lie in memory.
  template <class T>
  using Raw = Pack<std::conditional_t<kIsHalfWidth<T>, uint16_t, T>>;

  template <class A>
  static Pack<A> splat(A value) {
#if __has_builtin(__builtin_shufflevector)
    // g++ would fill these lanes one by one, since it lowers them before it knows of AVX2.
    if constexpr (kCount == 8 && sizeof(A) == 4) {
      const auto half = Simd<4>::splat(value);
      return __builtin_shufflevector(half, half, 0, 0, 0, 0, 0, 0, 0, 0);
    }
#endif
    return value - Pack<A>{};  // subtracting keeps the sign of -0
  }

  template <class Mask, class P>
  static P select(Mask mask, P yes, P no) {
    if constexpr (kCount == 1) {
      // The compiler would branch, and a new maximum comes at no time that it can predict.
      using Word = Bits<sizeof(P)>;
      const Word keep = Word{0} - static_cast<Word>(mask);
      const Word bits =
          (__builtin_bit_cast(Word, yes) & keep) | (__builtin_bit_cast(Word, no) & ~keep);
      return __builtin_bit_cast(P, bits);
    } else {
      return mask ? yes : no;
    }
  }

  // Both evaluate both sides, again so that nothing branches.
  template <class Mask>
  static Mask both(Mask a, Mask b) {
    return a & b;
  }
  template <class Mask>
  static Mask either(Mask a, Mask b) {
    return a | b;
  }

  template <class To, class P>
  static Pack<To> convert(P pack) {
    if constexpr (kCount == 1) {
      return static_cast<To>(pack);
    } else if constexpr (kCount == 8 && sizeof(P) == 16 && std::is_same_v<To, uint32_t>) {
      // g++ makes one instruction of this, and four of the builtin.
      return Pack<To>{pack[0], pack[1], pack[2], pack[3], pack[4], pack[5], pack[6], pack[7]};
    } else {
      return __builtin_convertvector(pack, Pack<To>);
    }
  }

  // The value in a pack of one lane.
  template <class A>
  static A only(A pack) {
    static_assert(kCount == 1);
    return pack;
  }

  // Applies a scalar function to each lane.
  template <class P, class Function>
  static P each(P pack, const Function& function) {
    if constexpr (kCount == 1) {
      return function(pack);
    } else {
      for (int i = 0; i < kCount; ++i) {
        pack[i] = function(pack[i]);
      }
      return pack;
    }
  }

  template <class T>
  static Raw<T> fetch(const T* source) {
    Raw<T> raw;
    std::memcpy(&raw, source, sizeof raw);
    return raw;
  }

  template <class T>
  static void put(T* target, Raw<T> raw) {
    std::memcpy(static_cast<void*>(target), &raw, sizeof raw);
  }

  template <class A, class T>
  static Pack<A> widen(Raw<T> raw) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return as_floats(convert<uint32_t>(raw) << 16U);
    } else if constexpr (std::is_same_v<T, Half>) {
      return from_half(convert<uint32_t>(raw));
    } else {
      return convert<A>(raw);
    }
  }

  template <class A, class T>
  static Pack<A> load(const T* source) {
    return widen<A, T>(fetch(source));
  }

  // Rounds to nearest even; integers wrap.
  template <class T, class P>
  static void store(T* target, P pack) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      put(target, convert<uint16_t>(to_bfloat16(pack)));
    } else if constexpr (std::is_same_v<T, Half>) {
      put(target, convert<uint16_t>(to_half(pack)));
    } else {
      put(target, convert<T>(pack));
    }
  }

  // To the nearest values that T can hold.
  template <class T, class P>
  static P rounded(P pack) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return as_floats(to_bfloat16(pack) << 16U);
    } else if constexpr (std::is_same_v<T, Half>) {
      return from_half(to_half(pack));
    } else {
      return pack;
    }
  }

  // e^x for x <= 0 or NaN, which is all that a softmax asks for.
  template <class P>
  static P exp_nonpositive(P x) {
    if constexpr (kCount > 1 && std::is_same_v<P, Floats>) {
      return exp_floats(x);
    } else if constexpr (kCount > 2) {
      return exp_doubles(x);
    } else {
      return each(x, [](auto lane) { return std::exp(lane); });
    }
  }

  // a / b where a few units of error in the last place do no harm.
  template <class P>
  static P quick_divide(P a, P b) {
    return a / b;
  }

 private:
  using Floats = Pack<float>;
  using Words = Pack<uint32_t>;

  static Floats as_floats(Words words) { return __builtin_bit_cast(Floats, words); }
  static Words as_words(Floats floats) { return __builtin_bit_cast(Words, floats); }

  static Words to_bfloat16(Floats x) {
    const Words bits = as_words(x);
    const Words rounded = (bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U;
    return select((bits & 0x7fffffffU) > 0x7f800000U, splat(0x7fc0U), rounded);
  }

  static constexpr uint32_t kHalfBiasGap = 112U << 23U;

  static Floats from_half(Words bits) {
    const Words magnitude = bits & 0x7fffU;
    const Words normal = (magnitude << 13U) + kHalfBiasGap;
    const Words subnormal = as_words(convert<float>(convert<int32_t>(magnitude)) * 0x1p-24F);
    const Words finite = select(magnitude < 0x400U, subnormal, normal);
    const Words any = select(magnitude >= 0x7c00U, normal + kHalfBiasGap, finite);
    return as_floats(any | ((bits & 0x8000U) << 16U));
  }

  static Words to_half(Floats x) {
    const Words bits = as_words(x);
    const Words magnitude = bits & 0x7fffffffU;
    const Words normal = (magnitude - kHalfBiasGap + 0xfffU + ((magnitude >> 13U) & 1U)) >> 13U;
    // Adding 0.5 makes the float unit round at half precision's smallest step.
    const Words subnormal = as_words(as_floats(magnitude) + 0.5F) - 0x3f000000U;
    const Words finite = select(magnitude < 0x38800000U, subnormal, normal);
    const Words special = select(magnitude > 0x7f800000U, splat(0x7e00U), splat(0x7c00U));
    return select(magnitude >= 0x477ff000U, special, finite) | ((bits >> 16U) & 0x8000U);
  }

  // 2^n e^r with |r| <= ln(2) / 2, by Taylor's series to r^7. Subnormal results become 0.
  static Floats exp_floats(Floats x) {
    constexpr float kRounder = 0x1.8p23F;  // adding it leaves round(y) in the low mantissa bits
    const Floats shifted = x * std::numbers::log2e_v<float> + kRounder;
    const Floats n = shifted - kRounder;
    // ln(2) in two parts, the first so short that its product with n is exact.
    constexpr float kLead = 355.0F / 512;
    const Floats r = (x - n * kLead) - n * static_cast<float>(std::numbers::ln2 - kLead);
    Floats series = r * (1.0F / 5040) + 1.0F / 720;
    series = series * r + 1.0F / 120;
    series = series * r + 1.0F / 24;
    series = series * r + 1.0F / 6;
    series = series * r + 0.5F;
    series = series * r + 1.0F;
    series = series * r + 1.0F;
    const Floats power = as_floats((as_words(shifted) + 127U) << 23U);
    return select(x < -87.3F, Floats{}, series * power);
  }

  // The same to r^13.
  static Pack<double> exp_doubles(Pack<double> x) {
    using Doubles = Pack<double>;
    constexpr double kRounder = 0x1.8p52;
    const Doubles shifted = x * std::numbers::log2e + kRounder;
    const Doubles n = shifted - kRounder;
    constexpr double kLead = 0xb17217f7 * 0x1p-32;  // the first 32 bits of ln(2)
    const Doubles r = (x - n * kLead) - n * 0x1.a39ef35793c76p-33;
    double coefficient = 1.0 / 6227020800;
    Doubles series = Doubles{} + coefficient;
#pragma GCC unroll 13
    for (int order = 13; order > 0; --order) {
      coefficient = order > 2 ? coefficient * order : 1;
      series = series * r + coefficient;
    }
    const auto power =
        __builtin_bit_cast(Doubles, (__builtin_bit_cast(Pack<uint64_t>, shifted) + 1023U) << 52U);
    return select(x < -708.39, Doubles{}, series * power);
  }
};

}  // namespace offgrid::kernel::cpu
