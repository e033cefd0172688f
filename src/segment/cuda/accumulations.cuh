// What the accumulations of fold_runs.cuh have in common.
#pragma once

#include <cstdint>

#include "core/kernel/ordered_key.h"
#include "segment/cuda/tiles.cuh"

namespace offgrid::segment::cuda {

using Word = unsigned long long;  // NOLINT(google-runtime-int): the type that CUDA's atomics take

// Takes its rows from a reducer of one lane.
template <class Reducer>
struct RowsOf {
  using Row = typename Reducer::Input::Row;
  static constexpr int kColumns = 1;

  Reducer reducer;

  [[nodiscard]] OFFGRID_SHARED_FN const Segments& segments() const {
    return reducer.params.segments;
  }
  [[nodiscard]] __device__ __forceinline__ Row load(int64_t offset, int /*columns*/) const {
    return reducer.input().load(offset);
  }
};

template <class C>
struct Adds {
  using Cell = C;
  using Value = C;
  static constexpr bool kIsSum = true;
  static constexpr int kBlocksPerSm = sizeof(C) > 4 ? 4 : 5;

  static __device__ __forceinline__ C fold(C a, C b) { return a + b; }
  static __device__ __forceinline__ void commit(C* cell, C value, bool /*is_shared*/) {
    atomicAdd(cell, value);
  }
};

template <class C>
struct KeepsHighest {
  using Cell = C;
  using Value = C;
  static constexpr bool kIsSum = false;
  static constexpr int kBlocksPerSm = sizeof(C) > 4 ? 4 : 5;

  static __device__ __forceinline__ C fold(C a, C b) { return max(a, b); }
  // Few members are a new best, and a read is cheaper than an atomic. A stale one is only too low.
  static __device__ __forceinline__ void commit(C* cell, C value, bool is_shared) {
    if (is_shared || __ldcg(cell) < value) {
      atomicMax(cell, value);
    }
  }
};

}  // namespace offgrid::segment::cuda
