// Division by a number that the host knows, as a multiplication and a shift (Granlund and
// Montgomery, 1994). A GPU has no instruction for integer division.
#pragma once

#include <cstdint>

#include "core/kernel/config.h"

namespace offgrid::kernel {

// Exact for divisors from 1, and numbers from 0, up to 2^31 - 1.
class FastDivisor {
 public:
  FastDivisor() = default;
  explicit FastDivisor(int64_t divisor) : value(static_cast<int>(divisor)) {
    while ((int64_t{1} << (shift_ - 31)) < divisor) {
      ++shift_;
    }
    factor_ = static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << shift_, divisor));
  }

  [[nodiscard]] OFFGRID_SHARED_FN int quotient(int number) const {
    return static_cast<int>(uint64_t{factor_} * static_cast<uint32_t>(number) >> shift_);
  }
  [[nodiscard]] OFFGRID_SHARED_FN int remainder(int number) const {
    return number - quotient(number) * value;
  }

  int value = 0;

 private:
  uint32_t factor_ = 0;
  int shift_ = 31;
};

}  // namespace offgrid::kernel
