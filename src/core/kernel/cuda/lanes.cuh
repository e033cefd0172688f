// The CUDA lane policy: packs of kCount values that one thread holds in registers and moves with
// accesses of up to 16 bytes. It mirrors cpu::Simd.
#pragma once

#include <cstdint>
#include <type_traits>

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/kernel/dtype.h"

namespace offgrid::kernel::cuda {

constexpr int kAccessBytes = 16;

template <class A, int kCount>
struct alignas(min<int>(sizeof(A) * kCount, kAccessBytes)) Lanes {
  A lane[kCount];

  template <class Function>
  static __device__ __forceinline__ Lanes generate(const Function& function) {
    Lanes result;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      result.lane[i] = function(i);
    }
    return result;
  }

#define OFFGRID_LANEWISE(symbol, Result)                                                       \
  friend __device__ __forceinline__ Lanes<Result, kCount> operator symbol(Lanes a, Lanes b) {  \
    return Lanes<Result, kCount>::generate([&](int i) { return a.lane[i] symbol b.lane[i]; }); \
  }
  OFFGRID_LANEWISE(+, A)
  OFFGRID_LANEWISE(-, A)
  OFFGRID_LANEWISE(*, A)
  OFFGRID_LANEWISE(/, A)
  OFFGRID_LANEWISE(^, A)
  OFFGRID_LANEWISE(&&, bool)
  OFFGRID_LANEWISE(||, bool)
  OFFGRID_LANEWISE(==, bool)
  OFFGRID_LANEWISE(!=, bool)
  OFFGRID_LANEWISE(>, bool)
  OFFGRID_LANEWISE(<=, bool)
#undef OFFGRID_LANEWISE

  __device__ __forceinline__ Lanes operator!() const {
    return generate([&](int i) { return !lane[i]; });
  }
};

// kBytes of memory in the widest words that one access can move.
template <int kBytes>
struct Words {
  using Word = std::conditional_t<(kBytes >= kAccessBytes), uint4, Bits<kBytes>>;
  static constexpr int kCount = kBytes / static_cast<int>(sizeof(Word));
  Word word[kCount];
};

// cuda::std::bit_cast came after the oldest toolkit that we support.
template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(To));
  return to;
}

template <int kCount>
struct Unrolled {
  static constexpr int kLanes = kCount;

  template <class A>
  using Pack = Lanes<A, kCount>;
  template <class T>
  using Raw = Words<static_cast<int>(sizeof(T)) * kCount>;

  template <class A>
  static __device__ __forceinline__ Pack<A> splat(A value) {
    return Pack<A>::generate([&](int) { return value; });
  }

  template <class A>
  static __device__ __forceinline__ Pack<A> select(Pack<bool> mask, Pack<A> yes, Pack<A> no) {
    return Pack<A>::generate([&](int i) { return mask.lane[i] ? yes.lane[i] : no.lane[i]; });
  }

  static __device__ __forceinline__ Pack<bool> both(Pack<bool> a, Pack<bool> b) { return a && b; }
  static __device__ __forceinline__ Pack<bool> either(Pack<bool> a, Pack<bool> b) { return a || b; }

  template <class To, class A>
  static __device__ __forceinline__ Pack<To> convert(Pack<A> pack) {
    return Pack<To>::generate([&](int i) { return static_cast<To>(pack.lane[i]); });
  }

  template <class A>
  static __device__ __forceinline__ A only(Lanes<A, 1> pack) {
    return pack.lane[0];
  }

  template <class A, class Function>
  static __device__ __forceinline__ Pack<A> each(Pack<A> pack, const Function& function) {
    return Pack<A>::generate([&](int i) { return function(pack.lane[i]); });
  }

  // Through the read-only path: the kernel must not write what it fetches.
  template <class T>
  static __device__ __forceinline__ Raw<T> fetch(const T* source) {
    Raw<T> raw;
#pragma unroll
    for (int i = 0; i < Raw<T>::kCount; ++i) {
      raw.word[i] = __ldg(reinterpret_cast<const typename Raw<T>::Word*>(source) + i);
    }
    return raw;
  }

  // Results are not read again soon, so they leave the cache first.
  template <class T>
  static __device__ __forceinline__ void put(T* target, Raw<T> raw) {
#pragma unroll
    for (int i = 0; i < Raw<T>::kCount; ++i) {
      __stcs(reinterpret_cast<typename Raw<T>::Word*>(target) + i, raw.word[i]);
    }
  }

  template <class A, class T>
  static __device__ __forceinline__ Pack<A> widen(Raw<T> raw) {
    if constexpr (std::is_same_v<T, BFloat16> && kCount > 1) {
      // One shift or mask per element; going through 16-bit registers takes two instructions.
      const auto pairs = bit_cast<Lanes<uint32_t, kCount / 2>>(raw);
      return Pack<A>::generate([&](int i) {
        const uint32_t pair = pairs.lane[i / 2];
        return __uint_as_float(i % 2 == 0 ? pair << 16U : pair & 0xffff0000U);
      });
    } else {
      const auto elements = bit_cast<Pack<T>>(raw);
      return Pack<A>::generate([&](int i) { return widen_one<A>(elements.lane[i]); });
    }
  }

  template <class A, class T>
  static __device__ __forceinline__ Pack<A> load(const T* source) {
    return widen<A, T>(fetch(source));
  }

  template <class T, class A>
  static __device__ __forceinline__ void store(T* target, Pack<A> pack) {
    put(target,
        bit_cast<Raw<T>>(Pack<T>::generate([&](int i) { return narrow_one<T>(pack.lane[i]); })));
  }

  template <class T, class A>
  static __device__ __forceinline__ Pack<A> rounded(Pack<A> pack) {
    return each(pack, [](A lane) { return widen_one<A>(narrow_one<T>(lane)); });
  }

  template <class A>
  static __device__ __forceinline__ Pack<A> exp_nonpositive(Pack<A> x) {
    if constexpr (std::is_same_v<A, float>) {
      // Its error grows with |x| no faster than the rounding of the subtraction that made x.
      return each(x, [](float lane) { return __expf(lane); });
    } else {
      return each(x, [](double lane) { return exp(lane); });
    }
  }

  template <class A>
  static __device__ __forceinline__ Pack<A> quick_divide(Pack<A> a, Pack<A> b) {
    if constexpr (std::is_same_v<A, float>) {
      return Pack<A>::generate([&](int i) { return __fdividef(a.lane[i], b.lane[i]); });
    } else {
      return a / b;
    }
  }

 private:
  template <class A, class T>
  static __device__ __forceinline__ A widen_one(T element) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return __bfloat162float(__ushort_as_bfloat16(element.bits));
    } else if constexpr (std::is_same_v<T, Half>) {
      return __half2float(__ushort_as_half(element.bits));
    } else {
      return static_cast<A>(element);
    }
  }

  template <class T, class A>
  static __device__ __forceinline__ T narrow_one(A value) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
    } else if constexpr (std::is_same_v<T, Half>) {
      return {__half_as_ushort(__float2half_rn(value))};
    } else {
      return static_cast<T>(value);
    }
  }
};

}  // namespace offgrid::kernel::cuda
