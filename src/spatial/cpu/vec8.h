// Eight points or boxes at a time.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <span>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "core/kernel/cpu/parallel.h"
#include "core/kernel/cpu/simd.h"
#include "spatial/geometry.h"

namespace offgrid::spatial::cpu {

using kernel::cpu::vectorised;

constexpr int kLanes = 8;
using Simd = kernel::cpu::Simd<kLanes>;
template <class T>
using Pack = Simd::Pack<T>;

// Both keep `b` if `a` is NaN.
template <class P>
P lower(P a, P b) {
  return a < b ? a : b;
}
template <class P>
P higher(P a, P b) {
  return a > b ? a : b;
}

template <class P, class Join>
auto fold(P pack, const Join& join) {
  pack = join(pack, __builtin_shufflevector(pack, pack, 4, 5, 6, 7, 0, 1, 2, 3));
  pack = join(pack, __builtin_shufflevector(pack, pack, 2, 3, 0, 1, 6, 7, 4, 5));
  return join(pack, __builtin_shufflevector(pack, pack, 1, 0, 3, 2, 5, 4, 7, 6))[0];
}
template <class P>
auto lowest(P pack) {
  return fold(pack, [](P a, P b) { return lower(a, b); });
}
template <class P>
auto highest(P pack) {
  return fold(pack, [](P a, P b) { return higher(a, b); });
}

// Bit i is lane i of a comparison.
template <class Mask>
unsigned bits_of(Mask mask) {
  const Pack<int32_t> words = Simd::convert<int32_t>(mask);
#ifdef __x86_64__
  const auto half = [](auto four) { return _mm_movemask_ps(__builtin_bit_cast(__m128, four)); };
  return half(__builtin_shufflevector(words, words, 0, 1, 2, 3)) |
         half(__builtin_shufflevector(words, words, 4, 5, 6, 7)) << 4;
#else
  return fold(words & Pack<int32_t>{1, 2, 4, 8, 16, 32, 64, 128},
              [](auto a, auto b) { return a | b; });
#endif
}

// Appends 8 * parent + lane for each lane of `mask`, without a branch. It may write 8 entries.
template <class Mask>
int* append_lanes(int* end, int parent, Mask mask) {
  static constexpr auto kLanesOf = [] {
    std::array<std::array<int, kLanes>, 256> table{};
    for (unsigned bits = 0; bits < table.size(); ++bits) {
      for (unsigned left = bits, i = 0; left != 0; left &= left - 1) {
        table[bits][i++] = std::countr_zero(left);
      }
    }
    return table;
  }();
  const unsigned bits = bits_of(mask);
  Simd::put(end, Simd::fetch(kLanesOf[bits].data()) + parent * kLanes);
  return end + std::popcount(bits);
}

// The compiler turns this loop into three vector instructions where the processor has them.
template <class P>
P squared_lengths(P x, P y, P z) {
  P result;
#pragma GCC unroll 1
  for (int i = 0; i < kLanes; ++i) {
    result[i] = squared_length(x[i], y[i], z[i]);
  }
  return result;
}

template <class T>
struct alignas(sizeof(Pack<T>)) PointVec8 {
  Pack<T> x;  // NaN in all three for padding, and for a point that was not finite
  Pack<T> y;
  Pack<T> z;

  [[nodiscard]] Pack<T> distances_from(const Xyz<T>& p) const {
    return squared_lengths(x - p.x, y - p.y, z - p.z);
  }
};

// Lane i is xyz[row(i)].
template <class T, class Row>
PointVec8<T> gather(std::span<const Xyz<T>> xyz, const Row& row) {
  const auto axis = [&](T Xyz<T>::* member) {
    const auto at = [&](int lane) { return xyz[row(lane)].*member; };
    return Pack<T>{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
  };
  return {axis(&Xyz<T>::x), axis(&Xyz<T>::y), axis(&Xyz<T>::z)};
}

template <class T>
struct AabbVec8 {
  PointVec8<T> low;
  PointVec8<T> high;

  // No point in a box is nearer.
  [[nodiscard]] Pack<T> distances_from(const Xyz<T>& p) const {
    const auto gap = [](Pack<T> from, Pack<T> to, T at) {
      return higher(higher(from - at, at - to), Pack<T>{});
    };
    return squared_lengths(gap(low.x, high.x, p.x), gap(low.y, high.y, p.y),
                           gap(low.z, high.z, p.z));
  }

  // No point in a box is farther.
  [[nodiscard]] Pack<T> farthest_from(const Xyz<T>& p) const {
    const auto span = [](Pack<T> from, Pack<T> to, T at) { return higher(at - from, to - at); };
    return squared_lengths(span(low.x, high.x, p.x), span(low.y, high.y, p.y),
                           span(low.z, high.z, p.z));
  }
};

}  // namespace offgrid::spatial::cpu
