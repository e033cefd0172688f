// Kernels that build one direction of a kernel map, which is a table of each target site's sources.
//
// A product takes many targets at once, and skips only the offsets that none of them has. So the
// table lists targets in slots, with those of like offsets together.
#pragma once

#include <cstdint>

#include "core/kernel/for_each.h"
#include "voxels/grid.h"

namespace offgrid::voxels {

constexpr int kMaxOffsets = 1024;
constexpr int kMaskBits = 32;
constexpr int kGroupSlots = 32;

OFFGRID_SHARED_FN constexpr int mask_words(int offsets) {
  return kernel::ceil_div(offsets, kMaskBits);
}

struct TableView {
  const int* targets;     // [slots]: each slot's row
  const int* sources;     // [offsets, slots]: the row that it reads, or -1
  const uint32_t* masks;  // [groups of slots, words]: the offsets that any slot of the group has
  int slots;
  int offsets;
  int source_rows;
  bool is_mirrored;  // offset j of the table takes weight offsets - 1 - j

  [[nodiscard]] OFFGRID_SHARED_FN int weight_offset(int j) const {
    return is_mirrored ? offsets - 1 - j : j;
  }

  [[nodiscard]] OFFGRID_KERNEL_FN bool is_source(int row) const {
    return static_cast<unsigned>(row) < static_cast<unsigned>(source_rows);
  }
  OFFGRID_KERNEL_FN void prefetch_source(int j, int64_t slot) const {
    if (slot < slots) {
      kernel::prefetch(sources + (int64_t{j} * slots + slot));
    }
  }

  // Both give -1 for none. Callers by name can pass any table, so rows are checked.
  [[nodiscard]] OFFGRID_KERNEL_FN int source(int j, int64_t slot) const {
    const int row = j >= 0 && slot < slots ? sources[int64_t{j} * slots + slot] : -1;
    return is_source(row) ? row : -1;
  }
  [[nodiscard]] OFFGRID_KERNEL_FN int target(int64_t slot) const {
    const int row = slot < slots ? targets[slot] : -1;
    return kernel::in_range(row, slots) ? row : -1;
  }

  [[nodiscard]] OFFGRID_KERNEL_FN uint32_t mask(int64_t group, int word) const {
    const int rest = offsets - word * kMaskBits;
    const uint32_t exists = rest < kMaskBits ? (1U << rest) - 1 : ~0U;
    return group * kGroupSlots < slots ? masks[group * mask_words(offsets) + word] & exists : 0;
  }
};

struct SortedSites {
  const uint64_t* keys;
  const int* order;  // each key's row, or null if that is its position
  int count;
  Grid grid;

  [[nodiscard]] OFFGRID_KERNEL_FN int row(int position) const {
    return order != nullptr ? order[position] : position;
  }

  // The first position whose key is not below `key`. It gallops from `near`, so that a close one
  // takes few steps.
  [[nodiscard]] OFFGRID_KERNEL_FN int lower_bound(uint64_t key, int near) const {
    int low = near;
    int high = near;
    for (int step = 1; high < count && keys[high] < key; step = grown(step)) {
      low = high + 1;
      high += kernel::min(step, count - high);
    }
    for (int step = 1; low > 0 && keys[low - 1] >= key; step = grown(step)) {
      high = low - 1;
      low -= kernel::min(step, low);
    }
    while (low < high) {
      const int middle = low + (high - low) / 2;
      const bool is_below = keys[middle] < key;
      low = is_below ? middle + 1 : low;
      high = is_below ? high : middle;
    }
    return low;
  }

 private:
  static OFFGRID_KERNEL_FN int grown(int step) { return kernel::min(step, 1 << 27) * 8; }
};

// An item is a target, in raster order. Its sources are near each other in that order, so each
// search starts where the last one ended.
struct FindSources {
  SortedSites targets;
  SortedSites sources;
  WindowAxes window;
  bool is_transposed;  // the targets are the window's inputs
  // The weight of each offset in a sort key, if there are no more than kMaskBits.
  uint32_t key_bits[kMaskBits];
  int stretch_bits;
  int* found;           // [offsets, targets], written only where the mask has a bit
  uint32_t* masks;      // [words, targets]
  uint64_t* sort_keys;  // or null

  [[nodiscard]] OFFGRID_KERNEL_FN int64_t source_cell(const Site& target, int axis, int j) const {
    const WindowAxis& along = window.axes[axis];
    const int64_t cell = is_transposed ? along.output_of(target.cell[axis], j)
                                       : along.input_of(target.cell[axis], j);
    return kernel::in_range(cell, sources.grid.size[axis]) ? cell : -1;
  }

  OFFGRID_KERNEL_FN void operator()(int64_t i, const kernel::FaultSink& /*faults*/) const {
    const Site target = targets.grid.site_of(targets.keys[i]);
    const int offsets = window.offsets();
    int near =
        static_cast<int>(targets.count == sources.count ? i : i * sources.count / targets.count);
    uint32_t mask = 0;
    uint32_t sort_key = 0;
    int j = 0;
    for (int j0 = 0; j0 < window.axes[0].size; ++j0) {
      const int64_t outer = target.cloud < targets.grid.batch ? source_cell(target, 0, j0) : -1;
      for (int j1 = 0; j1 < window.axes[1].size; ++j1) {
        const int64_t middle = outer >= 0 ? source_cell(target, 1, j1) : -1;
        const uint64_t column = sources.grid.key_of({target.cloud, {outer, middle, 0}});
        int64_t following = -1;  // the cell whose lower bound `near` is already
        for (int j2 = 0; j2 < window.axes[2].size; ++j2) {
          if (const int64_t inner = middle >= 0 ? source_cell(target, 2, j2) : -1; inner >= 0) {
            near = inner == following ? near : sources.lower_bound(column + inner, near);
            following = inner + 1;
            if (near < sources.count && sources.keys[near] == column + inner) {
              found[int64_t{j} * targets.count + i] = sources.row(near++);
              mask |= 1U << j % kMaskBits;
              sort_key |= key_bits[j % kMaskBits];
            }
          }
          ++j;
          if (j % kMaskBits == 0 || j == offsets) {
            masks[int64_t{(j - 1) / kMaskBits} * targets.count + i] = mask;
            mask = 0;
          }
        }
      }
    }
    if (sort_keys != nullptr) {
      // The rank of a Gray code: masks that follow each other differ in one offset.
      OFFGRID_UNROLL
      for (int shift = 1; shift < kMaskBits; shift *= 2) {
        sort_key ^= sort_key >> shift;
      }
      sort_keys[i] = static_cast<uint64_t>(i >> stretch_bits) << offsets | sort_key;
    }
  }
};

// An item is a slot. The first of each group also joins the group's masks.
struct FillTable {
  SortedSites targets;
  const int* positions;  // of each slot's target in raster order, or null if that is the slot
  const int* found;
  const uint32_t* target_masks;
  int offsets;
  int* target_rows;
  int* sources;
  uint32_t* masks;

  [[nodiscard]] OFFGRID_KERNEL_FN int position(int64_t slot) const {
    return positions != nullptr ? positions[slot] : static_cast<int>(slot);
  }

  OFFGRID_KERNEL_FN void operator()(int64_t slot, const kernel::FaultSink& /*faults*/) const {
    const int64_t count = targets.count;
    const int own = position(slot);
    target_rows[slot] = targets.row(own);
    for (int word = 0; word < mask_words(offsets); ++word) {
      const uint32_t mask = target_masks[word * count + own];
      constexpr int kBatch = 8;  // loads in flight
      for (int first = 0; first < kMaskBits && word * kMaskBits + first < offsets;
           first += kBatch) {
        const int64_t j = word * kMaskBits + first;
        int rows[kBatch];
        OFFGRID_UNROLL
        for (int b = 0; b < kBatch; ++b) {
          rows[b] = (mask >> (first + b) & 1U) != 0 ? found[(j + b) * count + own] : -1;
        }
        OFFGRID_UNROLL
        for (int b = 0; b < kBatch; ++b) {
          if (j + b < offsets) {
            sources[(j + b) * count + slot] = rows[b];
          }
        }
      }
#ifdef __CUDACC__
      const auto members = static_cast<int>(count - slot / kGroupSlots * kGroupSlots);
      const uint32_t any =
          __reduce_or_sync(members < kGroupSlots ? (1U << members) - 1 : ~0U, mask);
#else
      uint32_t any = 0;
      for (int64_t other = slot;
           slot % kGroupSlots == 0 && other < kernel::min(slot + kGroupSlots, count); ++other) {
        any |= target_masks[word * count + position(other)];
      }
#endif
      if (slot % kGroupSlots == 0) {
        masks[slot / kGroupSlots * mask_words(offsets) + word] = any;
      }
    }
  }
};

}  // namespace offgrid::voxels
