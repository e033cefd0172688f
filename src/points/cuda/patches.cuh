// How threads share out the values of a NeighbourIndices map whose features are rows, or are summed
// in rows.
//
// A thread owns a patch of kSlots neighbouring slots by kChannels neighbouring channels, and so
// transposes in registers: it moves rows of features and runs of slots 16 bytes at a time. The
// lanes of a warp cover whole sectors both ways, and step through the channels together.
#pragma once

#include <cstdint>

#include "core/kernel/cuda/dependent_launch.cuh"
#include "core/kernel/cuda/lanes.cuh"
#include "points/kernels.h"

namespace offgrid::points::cuda {

constexpr int kPatchThreads = 256;
constexpr int kWide = 4;

struct PatchGrid {
  int slot_bits = 0;     // 2^slot_bits neighbouring lanes differ in their slots,
  int channel_bits = 0;  // and 2^channel_bits such runs in their channels: together a team
  int64_t teams_per_item;

  PatchGrid(const NeighbourIndices& indices, int channels, int patch_slots, int patch_channels) {
    const auto slot_patches = kernel::ceil_div<int64_t>(indices.slots, patch_slots);
    while ((1 << slot_bits) < kernel::min<int64_t>(slot_patches, 32 / patch_slots)) {
      ++slot_bits;
    }
    // A thread takes about four patches, to pay for finding its rows.
    const int lanes = kernel::max(channels / patch_channels / 4, 32 / patch_channels / 4);
    while (slot_bits + channel_bits < 5 && (1 << channel_bits) < lanes &&
           (patch_channels << channel_bits) < channels) {
      ++channel_bits;
    }
    teams_per_item = kernel::ceil_div(slot_patches, int64_t{1} << slot_bits);
    // Few teams grow past a warp, or each thread would wait for many patches in turn.
    constexpr int64_t kEnoughBlocks = 512;
    while (blocks(indices) < kEnoughBlocks &&
           (int64_t{2} * patch_channels << channel_bits) < channels) {
      ++channel_bits;
    }
  }

  [[nodiscard]] int64_t blocks(const NeighbourIndices& indices) const {
    return kernel::ceil_div<int64_t>(
        indices.items.rows * teams_per_item << (slot_bits + channel_bits), kPatchThreads);
  }
};

// The calling thread's slots, and the rows that they read. If kRagged, those beyond an item's last
// slot repeat it.
template <class A, int kNeighbours, int kSlots, bool kRagged = false>
struct Patch {
  int64_t item;
  int64_t slot;
  int first_patch;  // of channels
  int patch_step;
  int rows[kSlots][kNeighbours];
  A weights[kSlots][kNeighbours];

  // Returns false if the thread has no slots.
  __device__ __forceinline__ bool find(const NeighbourIndices& indices, const PatchGrid& grid,
                                       const kernel::FaultSink& faults) {
    const int lane = kernel::cuda::lane_id();
    const int64_t team = kernel::cuda::thread_in_grid() >> (grid.slot_bits + grid.channel_bits);
    item = grid.teams_per_item == 1 ? team : team / grid.teams_per_item;
    slot = (((team - item * grid.teams_per_item) << grid.slot_bits) +
            (lane & ((1 << grid.slot_bits) - 1))) *
           kSlots;
    patch_step = 1 << grid.channel_bits;
    first_patch =
        static_cast<int>(kernel::cuda::thread_in_grid() >> grid.slot_bits) & (patch_step - 1);
    if (item >= indices.items.rows || slot >= indices.slots) {
      return false;
    }
    const int64_t first = (item * indices.slots + slot) * kNeighbours;
    const auto entry = [&](int i) {
      return first + (kRagged
                          ? kernel::min(i / kNeighbours, slots_left(indices) - 1) * kNeighbours +
                                i % kNeighbours
                          : i);
    };
    int64_t points[kSlots * kNeighbours];
#pragma unroll
    for (int i = 0; i < kSlots * kNeighbours; ++i) {
      points[i] = indices.index[entry(i)];
      weights[i / kNeighbours][i % kNeighbours] =
          kNeighbours > 1 ? static_cast<const A*>(indices.weight)[entry(i)] : 1;
    }
    const Span cloud = indices.cloud_of(item);
#pragma unroll
    for (int i = 0; i < kSlots * kNeighbours; ++i) {
      const int point = NeighbourIndices::checked(points[i], entry(i), cloud, faults);
      rows[i / kNeighbours][i % kNeighbours] = point < 0 ? -1 : cloud.begin + point;
    }
    return true;
  }

  [[nodiscard]] __device__ __forceinline__ int slots_left(const NeighbourIndices& indices) const {
    return static_cast<int>(kernel::min<int64_t>(indices.slots - slot, kSlots));
  }

  [[nodiscard]] __device__ __forceinline__ int64_t value_offset(const NeighbourIndices& indices,
                                                                int channel) const {
    return (item * indices.channels + channel) * indices.slots + slot;
  }
};

}  // namespace offgrid::points::cuda
