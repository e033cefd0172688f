// Element types as kernels see them, and the switches from a run-time tag to a C++ type.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

#include "core/kernel/config.h"

namespace offgrid::kernel {

enum class DType : uint8_t { kInt32, kInt64, kHalf, kBFloat16, kFloat, kDouble };

// Storage only: arithmetic happens after widening to Accumulator.
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
constexpr bool kIsHalfWidth = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;

// The type in which values of T are compared.
template <class T>
using Comparable = std::conditional_t<kIsHalfWidth<T>, float, T>;

// The type in which values of T are added and multiplied.
template <class T>
using Accumulator = std::conditional_t<std::is_integral_v<T>, int64_t, Comparable<T>>;

// The same, but unsigned for integers: they wrap, where signed overflow would be undefined.
template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, Comparable<T>>;

// The unsigned type of the given size, for code that moves values without reading them.
template <int kBytes>
using Bits = std::conditional_t<
    kBytes == 1, uint8_t,
    std::conditional_t<kBytes == 2, uint16_t, std::conditional_t<kBytes == 4, uint32_t, uint64_t>>>;

template <class A>
constexpr A kInfinity = std::numeric_limits<A>::infinity();
template <class A>
constexpr A kNotANumber = std::numeric_limits<A>::quiet_NaN();

// A number given by the caller, exact for either kind of element.
struct Number {
  double real = 0;
  int64_t integer = 0;

  template <class A>
  [[nodiscard]] OFFGRID_SHARED_FN A as() const {
    if constexpr (std::is_integral_v<A>) {
      return static_cast<A>(integer);
    } else {
      return static_cast<A>(real);
    }
  }
};

// An int32 or int64 array. Choosing at run time halves the number of kernels; the branch is
// uniform and sits outside their inner loops.
struct IndexView {
  const void* data = nullptr;
  bool is_int64 = false;

  OFFGRID_SHARED_FN explicit operator bool() const { return data != nullptr; }
  [[nodiscard]] OFFGRID_SHARED_FN const void* address(int64_t i) const {
    return static_cast<const char*>(data) + i * (is_int64 ? 8 : 4);
  }
  OFFGRID_SHARED_FN int64_t operator[](int64_t i) const {
    return is_int64 ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

// The visit functions call `visitor(T{})`; a generic lambda recovers T with decltype.
template <class Visitor>
void visit_floating(DType dtype, const Visitor& visitor) {
  if (dtype == DType::kHalf) {
    visitor(Half{});
  } else if (dtype == DType::kBFloat16) {
    visitor(BFloat16{});
  } else if (dtype == DType::kFloat) {
    visitor(float{});
  } else {
    visitor(double{});
  }
}

template <class Visitor>
void visit_integer(bool is_int64, const Visitor& visitor) {
  if (is_int64) {
    visitor(int64_t{});
  } else {
    visitor(int32_t{});
  }
}

template <class Visitor>
void visit_arithmetic(DType dtype, const Visitor& visitor) {
  if (dtype == DType::kInt32 || dtype == DType::kInt64) {
    visit_integer(dtype == DType::kInt64, visitor);
  } else {
    visit_floating(dtype, visitor);
  }
}

template <class Visitor>
void visit_bits(int64_t bytes, const Visitor& visitor) {
  if (bytes == 1) {
    visitor(uint8_t{});
  } else if (bytes == 2) {
    visitor(uint16_t{});
  } else if (bytes == 4) {
    visitor(uint32_t{});
  } else {
    visitor(uint64_t{});
  }
}

}  // namespace offgrid::kernel
