// Which pairs a block of the weight gradient takes, and their list.
#pragma once

#include "core/kernel/cuda/warp.cuh"
#include "voxels/conv_kernels.h"

namespace offgrid::voxels::weight_gradient {

using namespace kernel::cuda;
using kernel::ceil_div;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRounds = 8;
constexpr int kBatchSlots = kRounds * kThreads;

// A block takes the groups `index`, `index + count` and so on of offset j. It is idle if j is -1.
struct Share {
  int j;
  int index;
  int count;
};

// Each offset gets one of a tile's `shares`, and the others by how often a sample of the groups has
// it. Every block works this out alike, and the first writes each offset's range to `bounds`.
template <class Shared>
__device__ __forceinline__ Share find_share(const TableView& table, int shares, int number,
                                            int* bounds, Shared& shared) {
  constexpr int kSamples = 8 * kThreads;
  static_assert(kMaxOffsets <= 2 * kBatchSlots);
  int* const counts = &shared.pairs[0].x;
  const int words = mask_words(table.offsets);
  for (int j = thread_in_block(); j < words * kMaskBits; j += kThreads) {
    counts[j] = 0;
  }
  __syncthreads();
  const auto groups = kernel::max<int64_t>(ceil_div<int64_t>(table.slots, kGroupSlots), kSamples);
  for (int word = 0; word < words && shares > table.offsets; ++word) {
    const auto masks = Lanes<uint32_t, kSamples / kThreads>::generate([&](int i) {
      return table.mask((i * kThreads + thread_in_block()) * groups / kSamples, word);
    });
    int count = 0;
#pragma unroll
    for (const uint32_t mask : masks.lane) {
      count += __popc(warp_transpose(mask));
    }
    atomicAdd(&counts[word * kMaskBits + lane_id()], count);
  }
  if (thread_in_block() == 0) {
    shared.share = {-1, 0, 1};
  }
  __syncthreads();
  if (warp_id() == 0) {
    int total = 0;
    for (int word = 0; word < words; ++word) {
      total += warp_sum(counts[word * kMaskBits + lane_id()]);
    }
    int end = 0;
    for (int j = lane_id(); j < words * kMaskBits; j += kWarpSize) {
      const int count = j < table.offsets
                            ? 1 + static_cast<int>(int64_t{counts[j]} * (shares - table.offsets) /
                                                   kernel::max(total, 1))
                            : 0;
      end = __shfl_sync(kWholeWarp, end, kWarpSize - 1) + warp_prefix_sum(count);
      if (number >= end - count && number < end) {
        shared.share = {j, number - (end - count), count};
      }
      if (blockIdx.x == 0 && j < table.offsets) {
        bounds[2 * j] = end - count;
        bounds[2 * j + 1] = end;
      }
    }
  }
  __syncthreads();
  return shared.share;
}

// The groups of a share that have its offset. The warps take the share's groups in turn.
class WarpGroups {
 public:
  __device__ explicit WarpGroups(const Share& share)
      : first_(share.index + (warp_id() - kThreads) * share.count) {}

  // Lane i below kRounds gets the next group but i, or -1, and starts the load of its sources.
  __device__ __forceinline__ int next(const TableView& table, const Share& share) {
    const int step = kWarps * share.count;
    const auto groups = static_cast<int>(ceil_div<int64_t>(table.slots, kGroupSlots));
    int own = -1;
    for (int taken = 0; taken < kRounds;) {
      if (left_ != 0) {
        own = lane_id() == taken++ ? first_ + lowest_bit(left_) * step : own;
        left_ &= left_ - 1;
      } else if (first_ + kWarpSize * step < groups) {
        first_ += kWarpSize * step;
        const uint32_t mask = table.mask(first_ + lane_id() * step, share.j / kMaskBits);
        left_ = ballot((mask >> share.j % kMaskBits & 1U) != 0);
      } else {
        break;
      }
    }
    if (own >= 0) {
      table.prefetch_source(share.j, int64_t{own} * kGroupSlots);
      table.prefetch_source(share.j, int64_t{own} * kGroupSlots + kGroupSlots - 1);
    }
    return own;
  }

 private:
  int first_;
  uint32_t left_ = 0;  // of the 32 groups from `first_` on
};

// Lists the pairs of the groups that each warp's first lanes have, and returns how many there are.
template <class Shared>
__device__ __forceinline__ int list_pairs(const TableView& table, int j, int groups,
                                          Shared& shared) {
  int targets[kRounds];
  int sources[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int group = __shfl_sync(kWholeWarp, groups, i);
    const int64_t slot = group >= 0 ? int64_t{group} * kGroupSlots + lane_id() : table.slots;
    sources[i] = table.source(j, slot);
    targets[i] = table.target(slot);
  }
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int count = __popc(ballot(sources[i] >= 0));
    if (lane_id() == 0) {
      shared.counts[i * kWarps + warp_id()] = count;
    }
  }
  __syncthreads();
  static_assert(kRounds * kWarps == 2 * kWarpSize);
  const int even = shared.counts[2 * lane_id()];
  const int odd = shared.counts[2 * lane_id() + 1];
  const int through = warp_prefix_sum(even + odd);
  const int before = through - odd - (warp_id() % 2 == 0 ? even : 0);
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int place = __shfl_sync(kWholeWarp, before, (i * kWarps + warp_id()) / 2) +
                      __popc(ballot(sources[i] >= 0) & ((1U << lane_id()) - 1));
    if (sources[i] >= 0) {
      shared.pairs[place] = {targets[i], sources[i]};
    }
  }
  __syncthreads();
  return __shfl_sync(kWholeWarp, through, kWarpSize - 1);
}

}  // namespace offgrid::voxels::weight_gradient
