// Numbers as integers that sort as they do, for radix selection, atomicMax and a warp's reductions.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/kernel/dtype.h"

namespace offgrid::kernel {

template <class A>
OFFGRID_KERNEL_FN Bits<sizeof(A)> bits_of_number(A value) {
  Bits<sizeof(A)> bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

// Unsigned. Every NaN is the highest, and -0 lies below 0.
template <class A>
OFFGRID_KERNEL_FN Bits<sizeof(A)> ordered_key(A value) {
  using Key = Bits<sizeof(A)>;
  constexpr Key kSign = Key{1} << (8 * sizeof(A) - 1);
  const Key bits = bits_of_number(value);
  if constexpr (std::is_integral_v<A>) {
    return bits ^ kSign;
  } else {
    const Key key = (bits & kSign) != 0 ? ~bits : bits | kSign;
    return value <= kInfinity<A> ? key : ~Key{0};
  }
}

template <class A>
OFFGRID_KERNEL_FN A from_ordered_key(Bits<sizeof(A)> key) {
  static_assert(std::is_floating_point_v<A>);
  constexpr auto kSign = Bits<sizeof(A)>{1} << (8 * sizeof(A) - 1);
  const Bits<sizeof(A)> bits = (key & kSign) != 0 ? key ^ kSign : ~key;
  A value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Signed, for the result of arithmetic on a GPU that cannot be negative. Its bits sort as they are.
// NaN lies above infinity; only a float64 NaN can have kept a sign.
OFFGRID_KERNEL_FN int32_t nonnegative_key(float value) {
  return static_cast<int32_t>(bits_of_number(value));
}
OFFGRID_KERNEL_FN int64_t nonnegative_key(double value) {
  return static_cast<int64_t>(bits_of_number(value) & ~uint64_t{0} >> 1U);
}

}  // namespace offgrid::kernel
