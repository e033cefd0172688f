// An operand whose dtype a kernel learns as it runs. Under autocast the dtypes of one call differ,
// and a template would be compiled for every mix.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/kernel/dtype.h"

namespace offgrid::kernel {

// It holds float64 if A is double, and else any narrower type.
struct AnyArray {
  void* data;  // or null
  DType dtype;

  template <class W, class A>
  [[nodiscard]] OFFGRID_KERNEL_FN typename W::template Pack<A> load(int64_t i) const {
    if constexpr (std::is_same_v<A, float>) {
      if (dtype == DType::kBFloat16) {
        return W::template load<A>(static_cast<const BFloat16*>(data) + i);
      }
      if (dtype == DType::kHalf) {
        return W::template load<A>(static_cast<const Half*>(data) + i);
      }
    }
    return W::template load<A>(static_cast<const A*>(data) + i);
  }

  template <class A>
  OFFGRID_KERNEL_FN void prefetch(int64_t i) const {
    const bool is_narrow = dtype == DType::kBFloat16 || dtype == DType::kHalf;
    kernel::prefetch(static_cast<const char*>(data) + i * (is_narrow ? 2 : sizeof(A)));
  }

  template <class W, class A>
  OFFGRID_KERNEL_FN void store(int64_t i, typename W::template Pack<A> values) const {
    if (data == nullptr) {
      return;
    }
    if constexpr (std::is_same_v<A, float>) {
      if (dtype == DType::kBFloat16) {
        W::store(static_cast<BFloat16*>(data) + i, values);
        return;
      }
      if (dtype == DType::kHalf) {
        W::store(static_cast<Half*>(data) + i, values);
        return;
      }
    }
    W::store(static_cast<A*>(data) + i, values);
  }
};

}  // namespace offgrid::kernel
