// Atomics on one address take turns, so a row of sums that many entries name, a hub, would hold up
// a whole kernel. The kernel that clears the sums therefore also looks for hubs in a sample of the
// entries. Warps add to different copies of a hub's row, and the copies are added up afterwards.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/kernel/cuda/dependent_launch.cuh"
#include "segment/cuda/clear.h"

namespace offgrid::segment::cuda {

constexpr int kHubSlotBits = 7;
constexpr int kHubSlots = 1 << kHubSlotBits;
constexpr int kHubCopies = 64;
constexpr int kHubSamples = 1024;

__device__ __forceinline__ uint32_t hash_of(uint32_t value, int bits) {
  constexpr uint32_t kGoldenRatio = 0x9e3779b9U;
  return value * kGoldenRatio >> (32 - bits);
}

template <class Cell>
struct HubCopies {
  static_assert(sizeof(Cell) >= sizeof(int), "the hubs follow the cells in one allocation");

  int* hubs = nullptr;    // [kHubSlots]: the row in each slot, or -1. Null if none were sought
  Cell* cells = nullptr;  // [kHubSlots, kHubCopies, pitch]
  int pitch = 0;

  // Short calls would not repay a launch, and the atomics of wide rows spread by themselves.
  static HubCopies for_rows(int64_t entries, int64_t rows, int64_t columns,
                            const kernel::CudaContext& context) {
    if (entries < 1 << 18 || rows > INT32_MAX || columns > 256) {
      return {};
    }
    HubCopies copies{nullptr, nullptr, pitch_for(columns)};
    copies.cells = context.scratch->take<Cell>(copies.size() + kHubSlots);
    copies.hubs = reinterpret_cast<int*>(copies.cells + copies.size());
    return copies;
  }

  // Other copies of the same hubs.
  template <class Other>
  static HubCopies sharing(const HubCopies<Other>& other, int64_t columns,
                           const kernel::CudaContext& context) {
    HubCopies copies{other.hubs, nullptr, pitch_for(columns)};
    copies.cells = context.scratch->take<Cell>(copies.size());
    return copies;
  }

  // Each copy has cache lines of its own.
  static int pitch_for(int64_t columns) {
    constexpr int64_t kLine = 128 / sizeof(Cell);
    return static_cast<int>(kernel::ceil_div(columns, kLine) * kLine);
  }

  [[nodiscard]] OFFGRID_SHARED_FN int64_t size() const {
    return int64_t{kHubSlots} * kHubCopies * pitch;
  }

  // -1 if `row` is no hub.
  [[nodiscard]] __device__ __forceinline__ int slot_of(int row) const {
    const auto slot = static_cast<int>(hash_of(row, kHubSlotBits));
    return hubs != nullptr && row >= 0 && hubs[slot] == row ? slot : -1;
  }

  // Whether any of `count` rows from `first` on is a hub. A whole warp calls this.
  [[nodiscard]] __device__ __forceinline__ bool has_any(int first, int count) const {
    static_assert(kHubSlots == 4 * kernel::cuda::kWarpSize);
    if (hubs == nullptr) {
      return false;
    }
    const int4 own = reinterpret_cast<const int4*>(hubs)[kernel::cuda::lane_id()];
    const auto is_among = [&](int row) { return row >= first && row - first < count; };
    return __any_sync(kernel::cuda::kWholeWarp, is_among(own.x) || is_among(own.y) ||
                                                    is_among(own.z) || is_among(own.w)) != 0;
  }

  // The calling warp's copy.
  [[nodiscard]] __device__ __forceinline__ Cell* copy(int slot) const {
    const auto warp =
        static_cast<unsigned>(kernel::cuda::thread_in_grid()) / kernel::cuda::kWarpSize;
    return cells + (slot * kHubCopies + warp % kHubCopies) * pitch;
  }

  // The sum of a column's copies, which it clears.
  [[nodiscard]] __device__ __forceinline__ Cell take(int slot, int column) const {
    Cell* first = cells + slot * kHubCopies * pitch + column;
    Cell sum = 0;
#pragma unroll 16
    for (int i = 0; i < kHubCopies; ++i) {
      sum += first[i * pitch];
    }
    for (int i = 0; i < kHubCopies; ++i) {
      first[i * pitch] = 0;
    }
    return sum;
  }
};

// A thread owns a sample. Rows that share a counter may pass for hubs, which does no harm. Of two
// that want one slot, the more frequent gets it.
template <class RowOf>
__device__ __forceinline__ void find_hubs(int* hubs, int64_t entries, const RowOf& row_of) {
  constexpr int kCounterBits = 12;
  constexpr unsigned kMinSamples = 8;
  using Claim = unsigned long long;  // NOLINT(google-runtime-int): the type that atomicMax takes
  __shared__ unsigned counters[1 << kCounterBits];
  __shared__ Claim claims[kHubSlots];
  const int thread = kernel::cuda::thread_in_block();
  // Evenly spaced samples could miss a hub that takes every other entry.
  const int64_t stride = entries / kHubSamples;
  const int row = row_of(thread * stride + (stride * hash_of(thread * thread, 16) >> 16));
  for (int i = thread; i < 1 << kCounterBits; i += kHubSamples) {
    counters[i] = 0;
  }
  if (thread < kHubSlots) {
    claims[thread] = 0;
  }
  __syncthreads();
  unsigned* counter = counters + hash_of(row, kCounterBits);
  if (row >= 0) {
    atomicAdd(counter, 1U);
  }
  __syncthreads();
  // A hub is likely to be met twice in a warp, and a row that only shares its counter is not.
  const auto twins = static_cast<Claim>(__popc(__match_any_sync(kernel::cuda::kWholeWarp, row)));
  if (row >= 0 && *counter >= kMinSamples) {
    atomicMax(claims + hash_of(row, kHubSlotBits), Claim{*counter} << 40U | twins << 32U | row);
  }
  __syncthreads();
  if (thread < kHubSlots) {
    hubs[thread] = claims[thread] != 0 ? static_cast<int>(claims[thread]) : -1;
  }
}

// The first block looks for hubs, and the others share the clearing.
template <class Cell, class RowOf>
__global__ void __launch_bounds__(kHubSamples)
    clear_beside_search(Cell* sums, int64_t count, const HubCopies<Cell> copies, int64_t entries,
                        const RowOf row_of) {
  kernel::cuda::take_turn();
  if (blockIdx.x == 0) {
    find_hubs(copies.hubs, entries, row_of);
    return;
  }
  constexpr int kPerAccess = sizeof(uint4) / sizeof(Cell);
  const int64_t first = kernel::cuda::thread_in_grid() - kHubSamples;
  const auto clear_share = [&](Cell* cells, int64_t size) {
    for (int64_t i = first; i < size / kPerAccess; i += int64_t{gridDim.x - 1} * kHubSamples) {
      reinterpret_cast<uint4*>(cells)[i] = {};
    }
    if (first < size % kPerAccess) {
      cells[size - 1 - first] = 0;
    }
  };
  clear_share(sums, count);
  clear_share(copies.cells, copies.size());
}

// Clears `sums`, which start on 16 bytes, and the copies. row_of(entry) is -1 for a bad entry.
template <class Cell, class RowOf>
void clear_and_find_hubs(Cell* sums, int64_t count, const HubCopies<Cell>& copies, int64_t entries,
                         const RowOf& row_of, const kernel::CudaContext& context) {
  if (copies.hubs == nullptr) {
    clear(sums, count, context);
    return;
  }
  kernel::cuda::launch_dependent(clear_beside_search<Cell, RowOf>,
                                 kernel::cuda::device_limits().sm_count + 1, kHubSamples, context,
                                 sums, count, copies, entries, row_of);
}

// A block owns a slot, and a thread a column of one slice.
template <class Cell>
__global__ void add_hub_columns(const HubCopies<Cell> copies, Cell* sums, int64_t rows, int width) {
  kernel::cuda::take_turn();
  const auto slot = static_cast<int>(blockIdx.x);
  const int column = kernel::cuda::thread_in_block();
  if (const int row = copies.hubs[slot]; row >= 0) {
    sums[(column / width * rows + row) * width + column % width] += copies.take(slot, column);
  }
}

// `sums` are [slices, rows, width], and a copy is [slices, width].
template <class Cell>
void add_hub_copies(const HubCopies<Cell>& copies, Cell* sums, int64_t slices, int64_t rows,
                    int64_t width, const kernel::CudaContext& context) {
  if (copies.hubs != nullptr) {
    kernel::cuda::launch_dependent(add_hub_columns<Cell>, kHubSlots,
                                   static_cast<int>(slices * width), context, copies, sums, rows,
                                   static_cast<int>(width));
  }
}

}  // namespace offgrid::segment::cuda
