// Matrices of kTile columns, one for each token, and the SIMD vectors that they are read in.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "attention/core/kernels.h"
#include "core/kernel/cpu/gemm.h"
#include "core/kernel/cpu/parallel.h"
#include "core/kernel/cpu/simd.h"

namespace offgrid::attention::cpu {

template <class A>
constexpr int kLanes = 32 / sizeof(A);
template <class A>
using Simd = kernel::cpu::Simd<kLanes<A>>;
template <class A>
using Pack = typename Simd<A>::template Pack<A>;
using One = kernel::cpu::Simd<1>;

// Converts `count` values between an element type and its accumulator.
template <class T, class A>
void widen(const T* source, int64_t count, A* target) {
  int64_t i = 0;
  for (; i + kLanes<A> <= count; i += kLanes<A>) {
    Simd<A>::put(target + i, Simd<A>::template load<A>(source + i));
  }
  for (; i < count; ++i) {
    target[i] = One::load<A>(source + i);
  }
}

template <class T, class A>
void narrow(const A* source, int64_t count, T* target) {
  for (int64_t i = 0; i < count; i += kLanes<A>) {
    Simd<A>::store(target + i, Simd<A>::fetch(source + i));
  }
}

template <class A>
class Panel {
 public:
  explicit Panel(int64_t rows) : values_(rows * kTile) {}

  [[nodiscard]] int64_t rows() const { return std::ssize(values_) / kTile; }
  [[nodiscard]] int64_t size() const { return std::ssize(values_); }
  A* row(int64_t r = 0) { return values_.data() + r * kTile; }
  [[nodiscard]] const A* row(int64_t r = 0) const { return values_.data() + r * kTile; }

  void clear() { std::ranges::fill(values_, 0); }

  // this += left x right.
  void add_product(kernel::cpu::StridedMatrix<A> left, const Panel& right) {
    kernel::cpu::gemm(row(), left, right.row(), {.m = rows(), .n = kTile, .k = right.rows()});
  }

 private:
  std::vector<A> values_;
};

}  // namespace offgrid::attention::cpu
