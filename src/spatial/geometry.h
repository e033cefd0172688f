// Arithmetic that the CPU and CUDA must do alike to give the same indices, and the curve along
// which both sort points.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/kernel/dtype.h"

namespace offgrid::spatial {

template <class T>
struct Xyz {
  T x;
  T y;
  T z;

  [[nodiscard]] OFFGRID_KERNEL_FN bool is_finite() const {
    return x * 0 + y * 0 + z * 0 == 0;  // with no branch, so that the three loads overlap
  }
};

// Each step rounds monotonically, so the same formula on the gaps to a box is a true lower bound.
template <class T>
OFFGRID_KERNEL_FN T squared_length(T x, T y, T z) {
  return std::fma(z, z, std::fma(x, x, y * y));
}

template <class T>
OFFGRID_KERNEL_FN T squared_distance(const Xyz<T>& a, const Xyz<T>& b) {
  return squared_length(a.x - b.x, a.y - b.y, a.z - b.z);
}

// Bits for each axis of a cell number. Points lie on surfaces, so this leaves about one in a cell.
inline int curve_bits(int64_t points) {
  int bits = 2;
  while (bits < 10 && (int64_t{1} << (2 * bits - 2)) < points) {
    ++bits;
  }
  return bits;
}

// Puts two zeros between each of ten bits.
template <class Word>
OFFGRID_KERNEL_FN Word spaced_out(Word word) {
  word = (word | (word << 16U)) & 0x030000ffU;
  word = (word | (word << 8U)) & 0x0300f00fU;
  word = (word | (word << 4U)) & 0x030c30c3U;
  return (word | (word << 2U)) & 0x09249249U;
}

// A cell's place on the Hilbert curve, by Skilling's method. Unlike Morton's curve it never jumps,
// so every run of points has a tight box. Word is uint32_t or a SIMD pack of them.
template <class Word>
OFFGRID_KERNEL_FN Word curve_key(Word x, Word y, Word z, int bits) {
  for (int level = bits - 1; level > 0; --level) {
    const uint32_t below = (1U << level) - 1;
    const auto orient = [&](Word& axis) {
      const Word mirrors = 0U - ((axis >> level) & 1U);
      const Word swapped = (x ^ axis) & ~mirrors & below;
      axis ^= swapped;
      x ^= swapped | (mirrors & below);
    };
    orient(x);
    orient(y);
    orient(z);
  }
  Word key = (spaced_out(x) << 2U) | (spaced_out(y) << 1U) | spaced_out(z);
  for (unsigned shift = 1; shift < 32; shift *= 2) {  // from Gray code to binary
    key ^= key >> shift;
  }
  return key;
}

}  // namespace offgrid::spatial
