// An outer-product micro-kernel as in BLIS, without packing, since the tiles are small.
#include "core/kernel/cpu/gemm.h"

#include "core/kernel/cpu/parallel.h"
#include "core/kernel/cpu/simd.h"

namespace offgrid::kernel::cpu {
namespace {

constexpr int kVectors = 4;

template <class A>
using Vector = Simd<32 / sizeof(A)>;

// Up to twelve vectors of sums, which leave AVX2 a register for each row of `a` and one for `b`.
template <int kRows, class A, class RowOfC, class RowOfA>
void micro_kernel(const RowOfC& row_of_c, const RowOfA& row_of_a, int64_t step_of_a, const A* b,
                  GemmSizes sizes) {
  using V = Vector<A>;
  typename V::template Pack<A> acc[kRows * kVectors];
#pragma GCC unroll 12
  for (int i = 0; i < kRows * kVectors; ++i) {
    acc[i] = V::splat(A{0});
  }
  const A* a[kRows];
#pragma GCC unroll 3
  for (int r = 0; r < kRows; ++r) {
    a[r] = row_of_a(r);
  }
  for (int64_t k = 0; k < sizes.k; ++k) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const auto loaded = V::fetch(b + (k * sizes.n + v * V::kLanes));
#pragma GCC unroll 3
      for (int r = 0; r < kRows; ++r) {
        acc[r * kVectors + v] += loaded * a[r][k * step_of_a];
      }
    }
  }
#pragma GCC unroll 12
  for (int i = 0; i < kRows * kVectors; ++i) {
    A* target = row_of_c(i / kVectors) + i % kVectors * V::kLanes;
    V::put(target, V::fetch(target) + acc[i]);
  }
}

template <class A, class RowOfC, class RowOfA>
void multiply(const RowOfC& row_of_c, const RowOfA& row_of_a, int64_t step_of_a, const A* b,
              GemmSizes sizes) {
  if (sizes.k == 0) {
    return;  // and the factors may be null
  }
  for (int64_t column = 0; column < sizes.n; column += kVectors * Vector<A>::kLanes) {
    for (int64_t row = 0; row < sizes.m; row += 3) {
      const auto of_c = [&](int r) { return row_of_c(row + r) + column; };
      const auto of_a = [&](int r) { return row_of_a(row + r); };
      if (row + 3 <= sizes.m) {
        micro_kernel<3>(of_c, of_a, step_of_a, b + column, sizes);
      } else if (row + 2 == sizes.m) {
        micro_kernel<2>(of_c, of_a, step_of_a, b + column, sizes);
      } else {
        micro_kernel<1>(of_c, of_a, step_of_a, b + column, sizes);
      }
    }
  }
}

}  // namespace

template <class A>
void gemm(A* c, StridedMatrix<A> a, const A* b, GemmSizes sizes) {
  vectorised([&] {
    multiply([&](int64_t row) { return c + row * sizes.n; },
             [&](int64_t row) { return a.data + row * a.row_stride; }, a.column_stride, b, sizes);
  });
}

template <class A>
void gemm_on_rows(IndexedRows<A> c, IndexedRows<const A> a, const A* b, GemmSizes sizes) {
  vectorised([&] {
    multiply([&](int64_t row) { return c.data + c.indices[row] * c.stride; },
             [&](int64_t row) { return a.data + a.indices[row] * a.stride; }, 1, b, sizes);
  });
}

template void gemm_on_rows(IndexedRows<float>, IndexedRows<const float>, const float*, GemmSizes);
template void gemm_on_rows(IndexedRows<double>, IndexedRows<const double>, const double*,
                           GemmSizes);
template void gemm(float* c, StridedMatrix<float> a, const float* b, GemmSizes sizes);
template void gemm(double* c, StridedMatrix<double> a, const double* b, GemmSizes sizes);

}  // namespace offgrid::kernel::cpu
