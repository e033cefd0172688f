// What the channel GEMM and its weight gradient share. Warps work alone, and read operands straight
// from the cache: thin matrices are bound by memory, and float32 accuracy by its six instructions a
// step.
#pragma once

#include <cstdint>

#include "core/kernel/cuda/fragments.cuh"
#include "sphere/kernels.h"

namespace offgrid::sphere {

constexpr int kWarps = 4;

// With fewer registers, the compiler would move each load down to its first use.
template <class Mma>
constexpr int blocks_per_sm(int tiles) {
  const int when_thin = sizeof(typename Mma::Element) == 2 ? 4 : 3;
  return tiles == 1 ? when_thin : 2;
}

template <class T>
__device__ __forceinline__ T* first_row(const Fields& fields, int64_t sample, int64_t group) {
  return static_cast<T*>(fields.data) +
         (sample * fields.batch_stride + group * fields.group_stride);
}

}  // namespace offgrid::sphere
