// The matrix product inside fused CPU kernels, for tiles that stay in one thread's cache.
#pragma once

#include <cstdint>

namespace offgrid::kernel::cpu {

constexpr int kGemmColumns = 32;

// Swapping the strides transposes it.
template <class A>
struct StridedMatrix {
  const A* data;
  int64_t row_stride;
  int64_t column_stride;
};

struct GemmSizes {
  int64_t m;
  int64_t n;  // a multiple of kGemmColumns
  int64_t k;
};

// c[m, n] += a[m, k] b[k, n], where `b` and `c` are dense and row-major. A is float or double.
template <class A>
void gemm(A* c, StridedMatrix<A> a, const A* b, GemmSizes sizes);

// The rows of a matrix that `indices` name. They are `stride` apart, and dense themselves.
template <class A>
struct IndexedRows {
  A* data;
  int64_t stride;
  const int* indices;
};

// The same product, from and into such rows. Those of `c` are distinct.
template <class A>
void gemm_on_rows(IndexedRows<A> c, IndexedRows<const A> a, const A* b, GemmSizes sizes);

}  // namespace offgrid::kernel::cpu
