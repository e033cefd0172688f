// Addresses at even or growing distances, one addition each. Left to itself, the compiler works
// each out afresh, in five to ten instructions.
#pragma once

#include <cstdint>

#include "core/kernel/cuda/ptx.cuh"

namespace offgrid::sphere {

template <class T>
class Walk {
 public:
  // In elements. Each step is `growth` longer than the last.
  __device__ __forceinline__ Walk(T* first, int64_t step, int64_t growth = 0)
      : at_(first), step_(step * sizeof(T)), growth_(growth * sizeof(T)) {}

  __device__ __forceinline__ T* next() {
    using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
    T* const now = kernel::cuda::keep_in_register(at_);
    at_ = reinterpret_cast<T*>(reinterpret_cast<Byte*>(now) + step_);
    step_ += growth_;
    return now;
  }

 private:
  T* at_;
  int64_t step_;
  int64_t growth_;
};

}  // namespace offgrid::sphere
