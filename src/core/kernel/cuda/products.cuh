// A 16 x 16 by 16 x 8 product in each precision, behind one interface.
//
// The order of a sum's terms is free, so lane 4 g + q takes terms 4 q to 4 q + 3: one quad of left
// rows g and g + 8, and one of right column g. Each operand is then a plain vector load.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/kernel/arithmetic.h"
#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/launch.cuh"
#include "core/kernel/cuda/mma.cuh"

namespace offgrid::kernel::cuda {

constexpr int kTileRows = 16;
constexpr int kTileColumns = 8;

using Quads = Unrolled<kQuad>;
template <class T>
using RawQuad = Quads::Raw<T>;
using FloatQuad = Lanes<float, kQuad>;

__device__ __forceinline__ int own_row() { return lane_id() / kQuad; }
__device__ __forceinline__ int own_quad() { return lane_id() % kQuad; }

// A right operand whose columns are dense: a lane loads one quad of them from each of its four
// rows, which makes it a column of four tiles. With panel_quad() as that quad, its sums in those
// tiles are quads q and q + 4 of each result row.
__device__ __forceinline__ int panel_quad() { return own_row() / 2 + own_row() % 2 * kQuad; }

template <class T>
__device__ __forceinline__ RawQuad<T> column_of(const RawQuad<T> (&rows)[kQuad], int j) {
  return bit_cast<RawQuad<T>>(
      Lanes<T, kQuad>::generate([&](int e) { return bit_cast<Lanes<T, kQuad>>(rows[e]).lane[j]; }));
}

// Keep a value in registers. The compiler would otherwise work it out again at every use, which
// costs more instructions than the products do.
template <class T>
__device__ __forceinline__ T* pinned(T* address) {
  asm volatile("" : "+l"(address));
  return address;
}
__device__ __forceinline__ uint32_t pinned(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class T>
struct HalfProducts {
  using Element = T;
  using Sum = float;
  using Left = Lanes<uint32_t, 4>;
  using Right = Lanes<uint32_t, 2>;
  static constexpr int kTerms = 1;
  static constexpr bool kStartsFromZero = false;

  template <class Source>
  static __device__ __forceinline__ Right right(RawQuad<Source> raw) {
    if constexpr (std::is_same_v<Source, T>) {
      return bit_cast<Right>(raw);
    } else {
      const auto values = bit_cast<FloatQuad>(raw);
      return {{round_pair<T>(values.lane[0], values.lane[1]),
               round_pair<T>(values.lane[2], values.lane[3])}};
    }
  }

  template <class Source>
  static __device__ __forceinline__ Left left(RawQuad<Source> upper, RawQuad<Source> lower) {
    const Right a = right<Source>(upper);
    const Right b = right<Source>(lower);
    return {{a.lane[0], b.lane[0], a.lane[1], b.lane[1]}};
  }

  static __device__ __forceinline__ void add(int /*term*/, FloatQuad& sum, const Left& a,
                                             const Right& b) {
    mma_half<T>(sum, a, b);
  }
};

template <bool kExact>
struct FloatProducts {
  using Element = float;
  using Sum = float;
  struct Right {
    FloatQuad high;
    FloatQuad low;  // what TF32 leaves out; read only with kExact
  };
  struct Left {
    Right steps[2];
  };
  static constexpr int kTerms = kExact ? 6 : 2;
  // Tensor cores truncate their sums, so an exact step is added up apart, small terms first.
  static constexpr bool kStartsFromZero = kExact;

  template <class Source>
  static __device__ __forceinline__ Right right(RawQuad<Source> raw) {
    return split(bit_cast<FloatQuad>(raw));
  }

  template <class Source>
  static __device__ __forceinline__ Left left(RawQuad<Source> upper, RawQuad<Source> lower) {
    const auto a = bit_cast<FloatQuad>(upper);
    const auto b = bit_cast<FloatQuad>(lower);
    return {{split({{a.lane[0], b.lane[0], a.lane[1], b.lane[1]}}),
             split({{a.lane[2], b.lane[2], a.lane[3], b.lane[3]}})}};
  }

  static __device__ __forceinline__ void add(int term, FloatQuad& sum, const Left& a,
                                             const Right& b) {
    const int half = term % 2;
    const FloatQuad& left = kExact && term / 2 == 0 ? a.steps[half].low : a.steps[half].high;
    const FloatQuad& right = kExact && term / 2 == 1 ? b.low : b.high;
    mma_tf32(sum, left, right.lane[2 * half], right.lane[2 * half + 1]);
  }

  static __device__ __forceinline__ FloatQuad joined(const FloatQuad& sum, const FloatQuad& step,
                                                     const Left& /*a*/) {
    return sum + step;
  }

 private:
  static __device__ __forceinline__ Right split(const FloatQuad& values) {
    const FloatQuad high = Quads::each(values, round_to_tf32);
    return {high, values - high};
  }
};

struct DoubleProducts {
  using Element = double;
  using Sum = double;
  using Right = Lanes<double, kQuad>;
  struct Left {
    Right upper;
    Right lower;
  };
  static constexpr int kTerms = kQuad;
  static constexpr bool kStartsFromZero = false;

  template <class Source>
  static __device__ __forceinline__ Right right(RawQuad<Source> raw) {
    return bit_cast<Right>(raw);
  }

  template <class Source>
  static __device__ __forceinline__ Left left(RawQuad<Source> upper, RawQuad<Source> lower) {
    return {bit_cast<Right>(upper), bit_cast<Right>(lower)};
  }

  static __device__ __forceinline__ void add(int term, Right& sum, const Left& a, const Right& b) {
    mma_double(sum.lane[0], sum.lane[1], a.upper.lane[term], b.lane[term]);
    mma_double(sum.lane[2], sum.lane[3], a.lower.lane[term], b.lane[term]);
  }
};

// sum_at(l, r) += left[l] x right[r]. A product's instructions depend on each other, so the
// products take turns.
template <class Products, int kLefts, int kRights, class SumAt>
__device__ __forceinline__ void accumulate(const typename Products::Left (&left)[kLefts],
                                           const typename Products::Right (&right)[kRights],
                                           const SumAt& sum_at) {
  Lanes<typename Products::Sum, kQuad> parts[kLefts * kRights]{};
#pragma unroll
  for (int term = 0; term < Products::kTerms; ++term) {
#pragma unroll
    for (int i = 0; i < kLefts * kRights; ++i) {
      auto& sum = sum_at(i % kLefts, i / kLefts);
      Products::add(term, Products::kStartsFromZero ? parts[i] : sum, left[i % kLefts],
                    right[i / kLefts]);
      if constexpr (Products::kStartsFromZero) {
        sum =
            term == Products::kTerms - 1 ? Products::joined(sum, parts[i], left[i % kLefts]) : sum;
      }
    }
  }
}

// Calls visitor(Products{}, Source{}) for any arithmetic but float64. `source` is the arithmetic's
// dtype, or float32.
template <class Visitor>
void visit_products(Arithmetic arithmetic, DType source, const Visitor& visitor) {
  const auto with_half = [&](auto element) {
    using Products = HalfProducts<decltype(element)>;
    if (source == DType::kFloat) {
      visitor(Products{}, float{});
    } else {
      visitor(Products{}, element);
    }
  };
  if (arithmetic.dtype == DType::kBFloat16) {
    with_half(BFloat16{});
  } else if (arithmetic.dtype == DType::kHalf) {
    with_half(Half{});
  } else if (arithmetic.exact) {
    visitor(FloatProducts<true>{}, float{});
  } else {
    visitor(FloatProducts<false>{}, float{});
  }
}

// Calls body(Target{}) for a result that is in the type of the products or in that of their sums.
template <class Products, class Body>
__device__ __forceinline__ void with_target(DType dtype, const Body& body) {
  if (kIsHalfWidth<typename Products::Element> && dtype != DType::kFloat) {
    body(typename Products::Element{});
  } else {
    body(typename Products::Sum{});
  }
}

}  // namespace offgrid::kernel::cuda
