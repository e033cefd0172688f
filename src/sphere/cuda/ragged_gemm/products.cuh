// The Legendre stage and the mix of channels, as batches of matrix products of unequal sizes:
//
//   out[line][channel] = sum over the terms of b[line][term] a[term][channel]
//
// `a` and `out` are complex. A batch has `sizes()` sizes of product, the largest first, and
// `copies()` products of each. Its traits say how the operands lie in memory.
#pragma once

#include <cstdint>

#include <cuda_runtime.h>

#include "sphere/cuda/walk.cuh"
#include "sphere/harmonics/cuda_kernels.h"

namespace offgrid::sphere {

// Where the rows of a matrix start. Those of one order in a triangle lie ever further apart.
struct RowStarts {
  int pitch;
  int step = 1;
  int curve = 0;

  __device__ __forceinline__ int64_t operator[](int row) const {
    return int64_t{pitch} * (row * (step + curve * row));
  }

  // Through the rows from `row` on that lie `apart`.
  template <class T>
  [[nodiscard]] __device__ __forceinline__ Walk<T> walk(T* matrix, int row, int apart) const {
    return {matrix + (*this)[row], int64_t{pitch} * (apart * (step + curve * (2 * row + apart))),
            int64_t{pitch} * (2 * curve * apart * apart)};
  }
};

struct Extents {
  int lines;
  int channels;
  int terms;
};

struct Operands {
  const float2* a;
  RowStarts a_rows;
  const float* b;
  int b_pitch;  // in floats
  float2* out;
  RowStarts out_rows;
};

// One product for each order and parity, with the planes as channels.
template <bool kSynthesises>
struct LegendreProducts {
  static constexpr bool kIsComplex = false;  // b
  static constexpr bool kRowsOfAHoldTerms = false;
  static constexpr bool kRowsOfBHoldTerms = !kSynthesises;
  static constexpr bool kConjugatesA = false;
  static constexpr bool kConjugatesB = false;

  LegendreParams p;

  // An analysis also clears the orders that the rings cannot hold, as sums of no terms.
  [[nodiscard]] OFFGRID_SHARED_FN int sizes() const {
    return 2 * (kSynthesises ? p.orders : p.degrees);
  }
  [[nodiscard]] OFFGRID_SHARED_FN int copies() const { return 1; }

  [[nodiscard]] OFFGRID_SHARED_FN Extents extents(int size) const {
    const int degrees = (p.degrees - size / 2 - size % 2 + 1) / 2;
    return kSynthesises ? Extents{p.rows, p.planes, degrees}
                        : Extents{degrees, p.planes, size / 2 < p.orders ? p.rows : 0};
  }

  [[nodiscard]] __device__ __forceinline__ Operands operands(int size, int /*copy*/) const {
    const int m = size / 2;
    const int l = m + size % 2;
    const int64_t in_halves = int64_t{size} * p.plane_pitch;
    const int64_t in_triangle = (triangle_size(l) + m) * p.planes;
    const RowStarts rows{p.plane_pitch, 2 * p.orders};
    const RowStarts degrees{p.planes, 2 * l + 1, 2};
    return {reinterpret_cast<const float2*>(p.in) + (kSynthesises ? in_triangle : in_halves),
            kSynthesises ? degrees : rows,
            p.table + (order_start(m, p.degrees) + size % 2) * p.table_pitch,
            2 * p.table_pitch,
            reinterpret_cast<float2*>(p.out) + (kSynthesises ? in_halves : in_triangle),
            kSynthesises ? rows : degrees};
  }
};

// One product for each degree and group. `a` is the right operand.
template <MixProduct kProduct>
struct MixProducts {
  static constexpr bool kIsComplex = true;
  static constexpr bool kRowsOfAHoldTerms = kProduct == MixProduct::kInputs;
  static constexpr bool kRowsOfBHoldTerms = kProduct != MixProduct::kWeights;
  static constexpr bool kConjugatesA = kProduct == MixProduct::kInputs;
  static constexpr bool kConjugatesB = kProduct == MixProduct::kWeights;

  MixParams p;

  [[nodiscard]] OFFGRID_SHARED_FN int sizes() const { return p.degrees; }
  [[nodiscard]] OFFGRID_SHARED_FN int copies() const { return p.groups; }

  [[nodiscard]] OFFGRID_SHARED_FN Extents extents(int size) const {
    const int modes = (p.degrees - size) * p.batch;
    if constexpr (kProduct == MixProduct::kWeights) {
      return {p.inputs, p.outputs, modes};
    } else {
      return kProduct == MixProduct::kOutputs ? Extents{modes, p.outputs, p.inputs}
                                              : Extents{modes, p.inputs, p.outputs};
    }
  }

  [[nodiscard]] __device__ __forceinline__ Operands operands(int size, int group) const {
    struct Matrix {
      int64_t first;
      int pitch;
    };
    const int l = p.degrees - 1 - size;
    const int64_t before = triangle_size(l) * p.batch * p.groups + group;
    const Matrix x{before * p.inputs, p.groups * p.inputs};
    const Matrix y{before * p.outputs, p.groups * p.outputs};
    const Matrix w{(int64_t{l} * p.groups + group) * p.inputs * p.outputs, p.outputs};
    const auto from = [&](Matrix left, Matrix right, Matrix out) {
      return Operands{reinterpret_cast<const float2*>(p.right) + right.first,
                      {right.pitch},
                      p.left + 2 * left.first,
                      2 * left.pitch,
                      reinterpret_cast<float2*>(p.out) + out.first,
                      {out.pitch}};
    };
    if constexpr (kProduct == MixProduct::kWeights) {
      return from(x, y, w);
    } else {
      return kProduct == MixProduct::kOutputs ? from(x, w, y) : from(y, w, x);
    }
  }
};

// Calls visitor(batch).
template <class Visitor>
void visit_products(const LegendreParams& params, const Visitor& visitor) {
  params.synthesises ? visitor(LegendreProducts<true>{params})
                     : visitor(LegendreProducts<false>{params});
}

template <class Visitor>
void visit_products(const MixParams& params, const Visitor& visitor) {
  if (params.product == MixProduct::kOutputs) {
    visitor(MixProducts<MixProduct::kOutputs>{params});
  } else if (params.product == MixProduct::kInputs) {
    visitor(MixProducts<MixProduct::kInputs>{params});
  } else {
    visitor(MixProducts<MixProduct::kWeights>{params});
  }
}

}  // namespace offgrid::sphere
