// A warp's m16n8k16 product, D = A B + C, in each precision behind one interface. An Mma type has
//
//   Element, Sum       the types of the operands and of the accumulator
//   FragA, FragB       a lane's registers of A (16 x 16) and of B (16 x 8)
//   frag_a, frag_b     which make them from a lane's raw elements
//   issue              one of the kInstructions that make up the product
//
// The order of a sum's terms is free, as long as A and B agree. Lane 4 g + t gives frag_a any four
// terms of rows g and g + 8, and frag_b the same four of column g. Taking k = 4 t to 4 t + 3 makes
// each of those a plain vector load.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/kernel/arithmetic.h"
#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/launch.cuh"
#include "core/kernel/cuda/mma.cuh"
#include "core/kernel/cuda/ptx.cuh"

namespace offgrid::kernel::cuda {

constexpr int kMmaM = 16;
constexpr int kMmaN = 8;
constexpr int kMmaK = 16;

using Vec4 = Unrolled<kVec4>;
template <class T>
using RawVec4 = Vec4::Raw<T>;
using Float4 = Lanes<float, kVec4>;

// g and t of lane 4 g + t, under the names that the PTX manual gives them.
__device__ __forceinline__ int group_id() { return lane_id() / kVec4; }
__device__ __forceinline__ int thread_in_group() { return lane_id() % kVec4; }

// For a B that is row-major: a lane loads four neighbouring columns from each of its four rows,
// which gives it a column of four products. If it takes vector panel_vec4() of the row, its
// accumulators in those products are vectors t and t + 4 of a row of the result.
__device__ __forceinline__ int panel_vec4() { return group_id() / 2 + group_id() % 2 * kVec4; }

template <class T>
__device__ __forceinline__ RawVec4<T> column_of(const RawVec4<T> (&rows)[kVec4], int j) {
  return bit_cast<RawVec4<T>>(
      Lanes<T, kVec4>::generate([&](int e) { return bit_cast<Lanes<T, kVec4>>(rows[e]).lane[j]; }));
}

template <class T>
struct MmaHalf {
  using Element = T;
  using Sum = float;
  using FragA = Lanes<uint32_t, 4>;
  using FragB = Lanes<uint32_t, 2>;
  static constexpr int kInstructions = 1;
  static constexpr bool kStartsFromZero = false;

  template <class Source>
  static __device__ __forceinline__ FragB frag_b(RawVec4<Source> raw) {
    if constexpr (std::is_same_v<Source, T>) {
      return bit_cast<FragB>(raw);
    } else {
      const auto values = bit_cast<Float4>(raw);
      return {{round_pair<T>(values.lane[0], values.lane[1]),
               round_pair<T>(values.lane[2], values.lane[3])}};
    }
  }

  template <class Source>
  static __device__ __forceinline__ FragA frag_a(RawVec4<Source> upper, RawVec4<Source> lower) {
    const FragB a = frag_b<Source>(upper);
    const FragB b = frag_b<Source>(lower);
    return {{a.lane[0], b.lane[0], a.lane[1], b.lane[1]}};
  }

  static __device__ __forceinline__ void issue(int /*instruction*/, Float4& acc, const FragA& a,
                                               const FragB& b) {
    mma_half<T>(acc, a, b);
  }
};

// TF32, or with kExact 3xTF32: each operand is a high and a low part, and the three products that
// have a high one give float32 accuracy (Ootomo and Yokota, 2022).
template <bool kExact>
struct MmaTf32 {
  using Element = float;
  using Sum = float;
  struct FragB {
    Float4 high;
    Float4 low;  // what TF32 leaves out; read only with kExact
  };
  struct FragA {
    FragB steps[2];
  };
  static constexpr int kInstructions = kExact ? 6 : 2;
  // Tensor cores truncate their sums, so an exact step is added up apart, small terms first.
  static constexpr bool kStartsFromZero = kExact;

  template <class Source>
  static __device__ __forceinline__ FragB frag_b(RawVec4<Source> raw) {
    return split(bit_cast<Float4>(raw));
  }

  template <class Source>
  static __device__ __forceinline__ FragA frag_a(RawVec4<Source> upper, RawVec4<Source> lower) {
    const auto a = bit_cast<Float4>(upper);
    const auto b = bit_cast<Float4>(lower);
    return {{split({{a.lane[0], b.lane[0], a.lane[1], b.lane[1]}}),
             split({{a.lane[2], b.lane[2], a.lane[3], b.lane[3]}})}};
  }

  static __device__ __forceinline__ void issue(int instruction, Float4& acc, const FragA& a,
                                               const FragB& b) {
    const int half = instruction % 2;
    const Float4& left = kExact && instruction / 2 == 0 ? a.steps[half].low : a.steps[half].high;
    const Float4& right = kExact && instruction / 2 == 1 ? b.low : b.high;
    mma_tf32(acc, left, right.lane[2 * half], right.lane[2 * half + 1]);
  }

  static __device__ __forceinline__ Float4 joined(const Float4& acc, const Float4& step,
                                                  const FragA& /*a*/) {
    return acc + step;
  }

  static __device__ __forceinline__ FragB split(const Float4& values) {
    const Float4 high = Vec4::each(values, round_to_tf32);
    return {high, values - high};
  }
};

struct MmaDouble {
  using Element = double;
  using Sum = double;
  using FragB = Lanes<double, kVec4>;
  struct FragA {
    FragB upper;
    FragB lower;
  };
  static constexpr int kInstructions = kVec4;
  static constexpr bool kStartsFromZero = false;

  template <class Source>
  static __device__ __forceinline__ FragB frag_b(RawVec4<Source> raw) {
    return bit_cast<FragB>(raw);
  }

  template <class Source>
  static __device__ __forceinline__ FragA frag_a(RawVec4<Source> upper, RawVec4<Source> lower) {
    return {bit_cast<FragB>(upper), bit_cast<FragB>(lower)};
  }

  static __device__ __forceinline__ void issue(int instruction, FragB& acc, const FragA& a,
                                               const FragB& b) {
    mma_double(acc.lane[0], acc.lane[1], a.upper.lane[instruction], b.lane[instruction]);
    mma_double(acc.lane[2], acc.lane[3], a.lower.lane[instruction], b.lane[instruction]);
  }
};

// acc_at(m, n) += a[m] b[n]. The instructions of one product depend on each other, so those of
// different products are interleaved.
template <class Mma, int kM, int kN, class AccAt>
__device__ __forceinline__ void warp_gemm(const typename Mma::FragA (&a)[kM],
                                          const typename Mma::FragB (&b)[kN], const AccAt& acc_at) {
  Lanes<typename Mma::Sum, kVec4> parts[kM * kN]{};
#pragma unroll
  for (int instruction = 0; instruction < Mma::kInstructions; ++instruction) {
#pragma unroll
    for (int i = 0; i < kM * kN; ++i) {
      auto& acc = acc_at(i % kM, i / kM);
      Mma::issue(instruction, Mma::kStartsFromZero ? parts[i] : acc, a[i % kM], b[i / kM]);
      if constexpr (Mma::kStartsFromZero) {
        acc = instruction == Mma::kInstructions - 1 ? Mma::joined(acc, parts[i], a[i % kM]) : acc;
      }
    }
  }
}

// Calls visitor(Mma{}, Source{}) for any arithmetic but float64. `source` is the arithmetic's
// dtype, or float32.
template <class Visitor>
void visit_mma(Arithmetic arithmetic, DType source, const Visitor& visitor) {
  const auto with_half = [&](auto element) {
    using Mma = MmaHalf<decltype(element)>;
    if (source == DType::kFloat) {
      visitor(Mma{}, float{});
    } else {
      visitor(Mma{}, element);
    }
  };
  if (arithmetic.dtype == DType::kBFloat16) {
    with_half(BFloat16{});
  } else if (arithmetic.dtype == DType::kHalf) {
    with_half(Half{});
  } else if (arithmetic.exact) {
    visitor(MmaTf32<true>{}, float{});
  } else {
    visitor(MmaTf32<false>{}, float{});
  }
}

// Calls body(Target{}) for a result that is in the type of the operands or of the accumulator.
template <class Mma, class Body>
__device__ __forceinline__ void with_target(DType dtype, const Body& body) {
  if (kIsHalfWidth<typename Mma::Element> && dtype != DType::kFloat) {
    body(typename Mma::Element{});
  } else {
    body(typename Mma::Sum{});
  }
}

}  // namespace offgrid::kernel::cuda
