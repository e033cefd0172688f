// How a pass is cut into work tiles, and the order in which they are taken.
#pragma once

#include <cstdint>

#include "attention/core/kernels.h"

namespace offgrid::attention {

// A box of coordinates whose slots count along the last axis first. All but the first extent are
// powers of two.
struct Box {
  int extent[kMaxAxes];
  kernel::FastDivisor by_extent[kMaxAxes];
  int shift[kMaxAxes];        // from a coordinate to its slot
  uint32_t repeat[kMaxAxes];  // a bit wherever the axis starts again within 32 slots

  [[nodiscard]] OFFGRID_KERNEL_FN int coordinate(int axis, int slot) const {
    return axis == 0 ? slot >> shift[0] : slot >> shift[axis] & (extent[axis] - 1);
  }

  // Which of the 32 slots from `first` on have a coordinate in `range`.
  [[nodiscard]] OFFGRID_KERNEL_FN uint32_t bits_from(int axis, Interval range, int first) const {
    const Interval slots{kernel::clamp(range.begin, 0, extent[axis]) << shift[axis],
                         kernel::clamp(range.end, 0, extent[axis]) << shift[axis]};
    return axis == 0 ? slots.bits_from(first)
                     : slots.bits_from(first & ((extent[axis] << shift[axis]) - 1)) * repeat[axis];
  }
};

struct TilePlace {
  int sample;
  int head;  // the first of the tile
  int tile;  // along the sequence
};

struct Tiling {
  int rows;     // the resident tokens of a work tile
  int columns;  // the streamed tokens of a step; a multiple of 32

  // Query heads that share their keys share a tile too, so that it spans fewer positions.
  kernel::FastDivisor packed_heads;
  int tokens;  // of each of those heads

  int tiles;                       // along the sequence
  kernel::FastDivisor head_packs;  // of a sample
  int all_packs;                   // of all samples
  bool is_reversed;                // the last tiles go first, since causal rows grow
  int64_t max_steps;

  Box resident_box;
  Box streamed_box;
  kernel::FastDivisor tiles_along[kMaxAxes];  // for each residue
  kernel::FastDivisor residues[kMaxAxes];

  // Dividing by these is much of a short tile's work.
  kernel::FastDivisor by_columns;
  kernel::FastDivisor group;             // AttentionParams::group_size
  kernel::FastDivisor section_tiles;     // of a whole section
  kernel::FastDivisor section_packs[2];  // of a whole section, and of the last

  [[nodiscard]] OFFGRID_SHARED_FN int64_t work_tiles() const { return int64_t{tiles} * all_packs; }

  // A section is the packs whose streamed tokens fit the L2 cache together. Section by section, and
  // within one tile by tile, so that long tiles start first.
  [[nodiscard]] OFFGRID_KERNEL_FN TilePlace place(int work) const {
    const int first_pack = section_tiles.quotient(work) * section_packs[0].value;
    const int rest = work - first_pack * tiles;
    const kernel::FastDivisor& packs =
        section_packs[first_pack + section_packs[0].value <= all_packs ? 0 : 1];
    const int pack = first_pack + packs.remainder(rest);
    const int tile = packs.quotient(rest);
    return {head_packs.quotient(pack), head_packs.remainder(pack) * packed_heads.value,
            is_reversed ? tiles - 1 - tile : tile};
  }
};

Tiling make_tiling(const AttentionParams& params, Pass pass, int rows, int columns);

}  // namespace offgrid::attention
