// How the CUDA engine divides work. A block owns one slice, one tile of the merge path of rows and
// offsets, and one chunk of columns. Its threads form teams: a team's lanes lie across the chunk,
// a pack of columns each, and teams never shuffle, so they need not line up with warps.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "core/kernel/cuda/dependent_launch.cuh"
#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/ptx.cuh"
#include "core/kernel/cuda/warp.cuh"
#include "segment/cuda/spaced.cuh"
#include "segment/segments.h"

namespace offgrid::segment::cuda {

using kernel::ceil_div;
using kernel::max;
using kernel::min;
using kernel::cuda::launch_dependent;
using kernel::cuda::thread_in_block;
using kernel::cuda::Unrolled;

constexpr int kThreads = 256;

// Tiles shrink until a problem has about this many blocks. It is not read from the device, so that
// every GPU adds in the same order.
constexpr int64_t kEnoughBlocks = 2048;

// A thread's share of the grid.
struct Place {
  int64_t slice;
  int64_t tile;
  int64_t pack;
  int64_t column;
  int team;
  int lane;
  bool active;  // false for threads left over by the teams, or beyond the last column
};

// How a row's columns are dealt to packs. Runs of `spacing` packs interleave. If the row ends
// within a run, that run moves back to fit, and computes some columns a second time.
struct Packing {
  int columns = 1;
  int spacing = 1;  // a power of two

  [[nodiscard]] constexpr int64_t span() const { return int64_t{columns} * spacing; }
  [[nodiscard]] int64_t packs(int64_t width) const {
    return width / span() * spacing + std::min<int64_t>(width % span(), spacing);
  }
};

template <class W>
constexpr Packing kPackingOf{W::kLanes, 1};
template <int kSpacing>
constexpr Packing kPackingOf<SpacedBy<kSpacing>>{SpacedBy<kSpacing>::kLanes, kSpacing};

struct Grid {
  int lanes;
  int teams;
  Packing packing;
  int64_t slack;  // the most that a pack's column can exceed its number
  int team_items;
  int64_t packs;
  unsigned chunks;
  int64_t tiles;
  const int64_t* edge_slots;  // optional: see with_edges

  // Teams and chunks for rows of `width` columns. split() completes it.
  static Grid across(int64_t width, Packing packing, int threads = kThreads) {
    return across(width, packing, threads, packing.columns == 1 ? 128 : 64);
  }
  static Grid across(int64_t width, Packing packing, int threads, int64_t max_lanes) {
    Grid grid{};
    grid.packing = packing;
    grid.packs = packing.packs(width);
    grid.slack = width - (packing.span() - packing.spacing) - grid.packs;
    grid.chunks = static_cast<unsigned>(ceil_div(grid.packs, max_lanes));
    grid.lanes = static_cast<int>(ceil_div<int64_t>(grid.packs, grid.chunks));
    grid.teams = threads / grid.lanes;
    return grid;
  }

  // Gives each team between `fewest` and `most` of the items, in whole batches.
  [[nodiscard]] Grid split(int64_t items, int64_t slices, int fewest, int most,
                           int batch = 1) const {
    Grid grid = *this;
    const int64_t even = items * slices * chunks / (kEnoughBlocks * teams) / batch * batch;
    grid.team_items = static_cast<int>(std::min<int64_t>(std::max<int64_t>(even, fewest), most));
    grid.tiles = ceil_div<int64_t>(items, grid.tile_items());
    return grid;
  }

  [[nodiscard]] OFFGRID_SHARED_FN int tile_items() const { return teams * team_items; }
  [[nodiscard]] int64_t blocks(int64_t slices) const { return slices * tiles * chunks; }

  // kOneColumn lets the compiler drop the divisions.
  template <bool kOneColumn = false>
  [[nodiscard]] __device__ __forceinline__ Place place() const {
    const auto tile_count = static_cast<unsigned>(tiles);
    if constexpr (kOneColumn) {
      return {blockIdx.x / tile_count, blockIdx.x % tile_count, 0, 0, thread_in_block(), 0, true};
    } else {
      const unsigned row_block = blockIdx.x / chunks;
      const int team = thread_in_block() / lanes;
      const int lane = thread_in_block() - team * lanes;
      const int64_t pack = static_cast<int64_t>(blockIdx.x % chunks) * lanes + lane;
      const int64_t column = pack + min((pack & -packing.spacing) * (packing.columns - 1), slack);
      return {row_block / tile_count,      row_block % tile_count, pack, column, team, lane,
              team < teams && pack < packs};
    }
  }
};

// Inside a tile, slots and rows are counted from its first ones. Slots [0, closed) close in the
// tile, and slot `closed` is still open at its end.
struct Tile {
  int64_t first_slot;
  int64_t first_row;
  int64_t last_slot;
  int closed;
  int rows;
  bool consistent;  // false only if the indptr is bad
};

// The search for the number of offsets among the first `item` items.
struct DiagonalSearch {
  kernel::IndexView indptr;
  int64_t item;
  int64_t low;
  int64_t high;

  __device__ __forceinline__ DiagonalSearch(const Segments& segments, int64_t first_items)
      : indptr(segments.indptr),
        item(first_items),
        low(max<int64_t>(item - segments.rows, 0)),
        high(min(item, segments.groups + 1)) {}

  __device__ __forceinline__ bool operator()(int64_t i) const { return indptr[i] >= item - i; }
};

// A search takes several dependent loads, which is a large part of a short tile's life. If there
// are many tiles, this has a kernel search for all their edges at once.
Grid with_edges(Grid grid, const Segments& segments, const kernel::CudaContext& context);

// Called by the whole block. Unless the edges are known, two warps search for one each.
__device__ __forceinline__ Tile find_tile(const Segments& segments, const Grid& grid,
                                          int64_t tile) {
  __shared__ int64_t found[2];
  const int64_t begin = tile * grid.tile_items();
  const int64_t end = min(begin + grid.tile_items(), segments.items());
  if (grid.edge_slots == nullptr) {
    if (const int warp = thread_in_block() / kernel::cuda::kWarpSize; warp < 2) {
      const DiagonalSearch search(segments, warp == 0 ? begin : end);
      const int64_t slot = kernel::cuda::warp_search(search.low, search.high, search);
      if (kernel::cuda::lane_id() == 0) {
        found[warp] = slot;
      }
    }
    __syncthreads();
  }
  const auto edge = [&](int side) {
    return grid.edge_slots != nullptr ? grid.edge_slots[tile + side] : found[side];
  };
  const int64_t edge_slots[2] = {edge(0), edge(1)};
  const int64_t closed = edge_slots[1] - edge_slots[0];
  const bool consistent = closed >= 0 && closed <= end - begin;
  return {edge_slots[0],
          begin - edge_slots[0],
          edge_slots[1],
          consistent ? static_cast<int>(closed) : 0,
          consistent ? static_cast<int>(end - begin - closed) : 0,
          consistent};
}

// Called by the whole block: writes the row at which each slot ends, tile.closed + 1 in all, and
// ends in a barrier. Together the tiles check every offset; one that is bad gives false.
__device__ __forceinline__ bool stage_ends(const Segments& segments, const Tile& tile,
                                           uint16_t* ends, const kernel::FaultSink& faults) {
  bool valid = tile.consistent;
  const int64_t low = min(tile.first_slot, tile.last_slot);
  const int64_t high = max(tile.first_slot, tile.last_slot);
  for (int64_t slot = low + thread_in_block(); slot < high; slot += kThreads) {
    const int64_t offset = segments.indptr[slot];
    valid = segments.check_offset(slot, offset, faults) && valid;
    if (valid) {
      ends[slot - low] =
          static_cast<uint16_t>(kernel::clamp<int64_t>(offset - tile.first_row, 0, tile.rows));
    }
  }
  if (thread_in_block() == 0) {
    ends[tile.closed] = static_cast<uint16_t>(tile.rows);
  }
  return __syncthreads_and(valid ? 1 : 0) != 0;
}

// A walk over `left` consecutive items of a tile.
struct Cursor {
  int slot;
  int row;
  int left;

  __device__ __forceinline__ Cursor(const Tile& tile, const uint16_t* ends, int first_item,
                                    int items) {
    const int item = min(first_item, tile.closed + tile.rows);
    int high = min(item, tile.closed);
    slot = max(item - tile.rows, 0);
    while (slot < high) {
      const int middle = (slot + high) / 2;
      if (ends[middle] + middle < item) {
        slot = middle + 1;
      } else {
        high = middle;
      }
    }
    row = item - slot;
    left = min(items, tile.closed + tile.rows - item);
  }
};

// Where the rows of a tile lie for one thread. Everything per row is 32-bit: an address takes one
// widening multiply-add.
class RowAddresses {
 public:
  // `positions` holds the tile's part of `order`, and is not read without one.
  __device__ __forceinline__ RowAddresses(const Segments& segments, const Place& place,
                                          const Tile& tile, const uint32_t* positions)
      : positions_(positions),
        ordered_(segments.order != nullptr),
        width_(static_cast<uint32_t>(segments.width)),
        first_position_(ordered_ ? 0 : tile.first_row),
        origin_(kernel::cuda::keep_in_register(segments.row_offset(place.slice, first_position_) +
                                               place.column)) {}

  // A row's distance from the origin, from which the other two follow.
  [[nodiscard]] __device__ __forceinline__ uint32_t locate(int row) const {
    return ordered_ ? positions_[row] : row;
  }
  [[nodiscard]] __device__ __forceinline__ int64_t position(uint32_t located) const {
    return first_position_ + located;
  }
  [[nodiscard]] __device__ __forceinline__ int64_t offset(uint32_t located) const {
    return origin_ + static_cast<int64_t>(uint64_t{located} * width_);
  }

 private:
  const uint32_t* positions_;
  bool ordered_;
  uint32_t width_;
  int64_t first_position_;
  int64_t origin_;
};

// Called by the whole block, without a barrier. Returns the number of positions written.
__device__ __forceinline__ int stage_positions(const Segments& segments, const Tile& tile,
                                               uint32_t* positions) {
  if (segments.order == nullptr) {
    return 0;
  }
  const uint32_t* order = segments.order + tile.first_row;
  const auto last = static_cast<uint32_t>(segments.rows - 1);
#pragma unroll 8
  for (int row = thread_in_block(); row < tile.rows; row += kThreads) {
    positions[row] = min(__ldcs(order + row), last);
  }
  return tile.rows;
}

// Calls visit(i) for each i below `count`, unrolled so that i can index registers.
template <int kBatch, class Visit>
__device__ __forceinline__ void for_first(int count, const Visit& visit) {
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (i < count) {
      visit(i);
    }
  }
}

// The widest pack that one access moves, as long as `bytes_per_column` of state for each of its
// columns leave room in registers and shared memory.
template <class T>
constexpr int vector_width(int bytes_per_column) {
  constexpr int kMaxStateBytes = 64;
  int width = kernel::cuda::kAccessBytes / static_cast<int>(sizeof(T));
  while (width > 1 && width * bytes_per_column > kMaxStateBytes) {
    width /= 2;
  }
  return width;
}

}  // namespace offgrid::segment::cuda
