// Writes every row from its group, walking an indptr. A block labels each row of its tile with its
// slot, then its teams write the rows.
#pragma once

#include <cstdint>

#include "segment/cuda/tiles.cuh"

namespace offgrid::segment::cuda {

// 24 KB. An item takes a label or an end, and a position if there is an order.
constexpr int kMapHalfWords = 46 * kThreads;

// Called by the whole block, and ends in a barrier. Each thread walks an equal share of the tile's
// items; an odd number of words per share spreads the banks.
__device__ __forceinline__ void label_rows(const Tile& tile, const uint16_t* ends,
                                           uint16_t* labels) {
  const int items = 2 * (ceil_div(tile.closed + tile.rows, 2 * kThreads) | 1);
  Cursor cursor(tile, ends, thread_in_block() * items, items);
  int end = ends[cursor.slot];
#pragma unroll 4
  for (int item = 0; item < cursor.left; ++item) {
    if (cursor.row < end) {
      labels[cursor.row++] = static_cast<uint16_t>(cursor.slot);
    } else {
      end = ends[++cursor.slot];
    }
  }
  __syncthreads();
}

// The rows first, first + step, .. below end.
struct RowRange {
  int first;
  int end;
  int step;
};

// Only the first and last slots hold rows of no group.
__device__ __forceinline__ RowRange grouped_rows(const Segments& segments, const Tile& tile,
                                                 const uint16_t* ends) {
  RowRange rows{tile.first_slot == 0 ? ends[0] : 0, tile.rows, 1};
  if (tile.last_slot > segments.groups) {
    rows.end = tile.closed > 0 ? ends[tile.closed - 1] : 0;
  }
  return rows;
}

// Calls visit(row, count) for batches of rows. The count of a full batch is a compile-time
// constant, so its rows need no bounds checks.
template <int kBatch, class Visit>
__device__ __forceinline__ void for_each_batch(const RowRange& range, const Visit& visit) {
  int row = range.first;
#pragma unroll 1
  for (; row + (kBatch - 1) * range.step < range.end; row += kBatch * range.step) {
    visit(row, std::integral_constant<int, kBatch>{});
  }
#pragma unroll 1
  for (; row < range.end; row += range.step) {
    visit(row, std::integral_constant<int, 1>{});
  }
}

// Neighbouring rows of one column, the commonest narrow case: addresses are constants apart.
struct ColumnAddresses {
  int64_t first_position;
  int64_t origin;

  static __device__ __forceinline__ int64_t locate(int row) { return row; }
  [[nodiscard]] __device__ __forceinline__ int64_t position(int64_t row) const {
    return first_position + row;
  }
  [[nodiscard]] __device__ __forceinline__ int64_t offset(int64_t row) const {
    return origin + row;
  }
};

// A vector's worth of a group stays in registers while the rows stay in that group. A single
// element is cheaper to load again, through the L1 cache, than to test for.
template <int kPackWidth, class Mapper, class Addresses, class Share>
__device__ __forceinline__ void write_rows(const Mapper& mapper, const Addresses& rows,
                                           const RowRange& range, const uint16_t* labels,
                                           const Share& share) {
  using Row = typename Mapper::Input::Row;
  constexpr int kBatch = sizeof(Row) > kernel::cuda::kAccessBytes ? 2 : 4;
  typename Mapper::Shared shared[kPackWidth > 1 ? 1 : kBatch]{};
  int shared_slot = -1;  // NOLINT(misc-const-correctness): it changes if packs are vectors
  for_each_batch<kBatch>(range, [&](int first, auto count) {
    constexpr int kCount = decltype(count)::value;
    decltype(rows.locate(0)) located[kCount];
    Row batch[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      located[i] = rows.locate(first + i * range.step);
      batch[i] = mapper.input().load(rows.offset(located[i]));
      if constexpr (kPackWidth == 1) {
        shared[i] = share(labels[first + i * range.step]);
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kPackWidth > 1) {
        if (const int slot = labels[first + i * range.step]; slot != shared_slot) {
          shared_slot = slot;
          shared[0] = share(slot);
        }
      }
      mapper.write(rows.offset(located[i]), shared[kPackWidth > 1 ? 0 : i], batch[i],
                   rows.position(located[i]));
    }
  });
}

template <class Mapper, int kPackWidth, bool kPlainColumn>
__global__ void __launch_bounds__(kThreads, 4)
    map_tiles(const __grid_constant__ Mapper mapper, const Grid grid,
              const kernel::FaultSink faults) {
  __shared__ uint32_t positions[kMapHalfWords / 2 + 1];  // followed by the labels, then the ends
  kernel::cuda::take_turn();

  const Segments& segments = mapper.params.segments;
  const Place place = grid.place<kPlainColumn>();
  const Tile tile = find_tile(segments, grid, place.tile);
  const int staged = kPlainColumn ? 0 : stage_positions(segments, tile, positions);
  auto* labels = reinterpret_cast<uint16_t*>(positions + staged);
  uint16_t* ends = labels + tile.rows;
  if (!stage_ends(segments, tile, ends, faults)) {
    return;
  }
  label_rows(tile, ends, labels);
  if (!place.active) {
    return;
  }

  const RowRange grouped = grouped_rows(segments, tile, ends);
  const int begin = grouped.first;
  const int end = grouped.end;
  const int teams = kPlainColumn ? kThreads : grid.teams;
  const RowAddresses rows(segments, place, tile, positions);
  for (int row = place.team; row < tile.rows - (end - begin); row += teams) {
    mapper.clear(rows.offset(rows.locate(row < begin ? row : row - begin + end)));
  }

  const int64_t first_group = tile.first_slot - 1;
  const int64_t group_origin = kernel::cuda::keep_in_register(
      segments.group_offset(place.slice, first_group) + place.column);
  const uint32_t width = kPlainColumn ? 1 : static_cast<uint32_t>(segments.width);
  const auto share = [&](uint32_t slot) {
    return mapper.share(first_group + slot,
                        group_origin + static_cast<int64_t>(uint64_t{slot} * width));
  };
  // Taking turns makes the block's stores contiguous; a run of rows per team reloads groups less.
  RowRange range{begin + place.team, end, teams};
  if constexpr (kPlainColumn) {
    const ColumnAddresses column{tile.first_row, rows.offset(0)};
    // Rotated so that each warp's stores start on a cache line.
    range.first = begin + static_cast<int>((place.team - column.offset(begin)) & (kThreads - 1));
    write_rows<1>(mapper, column, range, labels, share);
  } else {
    if (kPackWidth > 1 && grid.lanes >= 8 && tile.rows < 4 * teams * tile.closed) {
      const int run = ceil_div(end - begin, teams);
      range = {begin + place.team * run, min(begin + (place.team + 1) * run, end), 1};
    }
    write_rows<kPackWidth>(mapper, rows, range, labels, share);
  }
}

// kPlainColumn: one column, and no order.
template <class W, bool kPlainColumn, class Mapper>
void map_sorted(const Mapper& mapper, const kernel::CudaContext& context) {
  // Short tiles of whole rows keep the stores of the blocks in flight close together in memory.
  // Rows that go through an order are scattered anyway.
  const Segments& segments = mapper.params.segments;
  const bool writes_run = W::kLanes > 1 && segments.order == nullptr;
  constexpr int kMostItems = W::kLanes > 1 ? 32 : 64;
  const int most_items = writes_run ? kMostItems / 2 : kMostItems;
  const Grid across = writes_run ? Grid::across(segments.width, kPackingOf<W>, kThreads, kThreads)
                                 : Grid::across(segments.width, kPackingOf<W>);
  const int capacity = segments.order != nullptr ? kMapHalfWords / 3 : kMapHalfWords;
  const Grid grid = across.split(segments.items(), segments.slices, 8,
                                 std::min(capacity / across.teams, most_items));
  launch_dependent(map_tiles<Mapper, W::kLanes, kPlainColumn>, grid.blocks(segments.slices),
                   kThreads, context, mapper, with_edges(grid, segments, context), context.faults);
}

}  // namespace offgrid::segment::cuda
