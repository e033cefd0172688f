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
template <int kRows, class A>
void micro_kernel(A* c, StridedMatrix<A> a, const A* b, GemmSizes sizes) {
  using V = Vector<A>;
  typename V::template Pack<A> acc[kRows * kVectors];
#pragma GCC unroll 12
  for (int i = 0; i < kRows * kVectors; ++i) {
    acc[i] = V::splat(A{0});
  }
  for (int64_t k = 0; k < sizes.k; ++k) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const auto loaded = V::fetch(b + (k * sizes.n + v * V::kLanes));
#pragma GCC unroll 3
      for (int r = 0; r < kRows; ++r) {
        acc[r * kVectors + v] += loaded * a.data[r * a.row_stride + k * a.column_stride];
      }
    }
  }
#pragma GCC unroll 12
  for (int i = 0; i < kRows * kVectors; ++i) {
    A* target = c + (i / kVectors * sizes.n + i % kVectors * V::kLanes);
    V::put(target, V::fetch(target) + acc[i]);
  }
}

}  // namespace

template <class A>
void gemm(A* c, StridedMatrix<A> a, const A* b, GemmSizes sizes) {
  vectorised([&] {
    for (int64_t column = 0; column < sizes.n; column += kVectors * Vector<A>::kLanes) {
      for (int64_t row = 0; row < sizes.m; row += 3) {
        A* target = c + (row * sizes.n + column);
        const StridedMatrix<A> rows{a.data + row * a.row_stride, a.row_stride, a.column_stride};
        if (row + 3 <= sizes.m) {
          micro_kernel<3>(target, rows, b + column, sizes);
        } else if (row + 2 == sizes.m) {
          micro_kernel<2>(target, rows, b + column, sizes);
        } else {
          micro_kernel<1>(target, rows, b + column, sizes);
        }
      }
    }
  });
}

template void gemm(float* c, StridedMatrix<float> a, const float* b, GemmSizes sizes);
template void gemm(double* c, StridedMatrix<double> a, const double* b, GemmSizes sizes);

}  // namespace offgrid::kernel::cpu
