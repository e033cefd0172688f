// Matrices of kTile columns, one for each token, and the one product that the CPU kernels use.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "attention/kernels.h"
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

// A matrix that is read one number at a time, in either orientation.
template <class A>
struct Factors {
  const A* data;
  int64_t row_stride;
  int64_t term_stride;
};

// Twelve vectors of sums, which leave AVX2 a register for each factor and one for a load.
template <int kRows, class A>
void add_rows(A* sums, Factors<A> left, const A* right, int64_t terms) {
  constexpr int kVectors = 4;
  for (int first = 0; first < kTile; first += kVectors * kLanes<A>) {
    const auto place = [&](int i) {
      return sums + (i / kVectors * kTile + first + i % kVectors * kLanes<A>);
    };
    std::array<Pack<A>, static_cast<size_t>(kRows) * kVectors> packs;
#pragma GCC unroll 12
    for (int i = 0; i < kRows * kVectors; ++i) {
      packs[i] = Simd<A>::fetch(place(i));
    }
    for (int64_t term = 0; term < terms; ++term) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Pack<A> loaded = Simd<A>::fetch(right + (term * kTile + first + v * kLanes<A>));
#pragma GCC unroll 3
        for (int r = 0; r < kRows; ++r) {
          packs[r * kVectors + v] +=
              loaded * left.data[r * left.row_stride + term * left.term_stride];
        }
      }
    }
#pragma GCC unroll 12
    for (int i = 0; i < kRows * kVectors; ++i) {
      Simd<A>::put(place(i), packs[i]);
    }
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
  void add_product(Factors<A> left, const Panel& right) {
    const auto from = [&](int64_t r) {
      return Factors<A>{left.data + r * left.row_stride, left.row_stride, left.term_stride};
    };
    int64_t r = 0;
    for (; r + 3 <= rows(); r += 3) {
      add_rows<3>(row(r), from(r), right.row(), right.rows());
    }
    if (r + 2 == rows()) {
      add_rows<2>(row(r), from(r), right.row(), right.rows());
    } else if (r < rows()) {
      add_rows<1>(row(r), from(r), right.row(), right.rows());
    }
  }

 private:
  std::vector<A> values_;
};

}  // namespace offgrid::attention::cpu
