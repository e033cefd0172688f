// Writes rows that lie in sorted order and that vectors do not fit. A block owns a tile, whose
// elements its threads take in turn, heedless of where rows end. Each warp's store then fills whole
// sectors; partly filled ones would take more than twice as long.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/kernel/fast_divisor.h"
#include "segment/cuda/map_sorted.cuh"

namespace offgrid::segment::cuda {

constexpr int kMaxFlatElements = 16384;
constexpr int kMaxFlatWidth = kMaxFlatElements / 4;

template <class Mapper>
__global__ void __launch_bounds__(kThreads, 4)
    map_flat_tiles(const __grid_constant__ Mapper mapper, const Grid grid,
                   kernel::FastDivisor by_width, const kernel::FaultSink faults) {
  __shared__ uint16_t labels[kMaxFlatElements / 2 + 1];  // followed by the ends
  kernel::cuda::take_turn();

  const Segments& segments = mapper.params.segments;
  const Place place = grid.place</*kOneColumn=*/true>();
  const Tile tile = find_tile(segments, grid, place.tile);
  uint16_t* ends = labels + tile.rows;
  if (!stage_ends(segments, tile, ends, faults)) {
    return;
  }
  label_rows(tile, ends, labels);

  const auto width = static_cast<int>(segments.width);
  const RowRange rows = grouped_rows(segments, tile, ends);
  const int begin = rows.first * width;
  const int end = rows.end * width;
  const int64_t origin =
      kernel::cuda::keep_in_register(segments.row_offset(place.slice, tile.first_row));
  for (int i = thread_in_block(); i < tile.rows * width - (end - begin); i += kThreads) {
    mapper.clear(origin + (i < begin ? i : i - begin + end));
  }

  using Row = typename Mapper::Input::Row;
  constexpr int kBatch = sizeof(Row) + sizeof(typename Mapper::Shared) > 8 ? 4 : 8;
  const int64_t first_group = tile.first_slot - 1;
  const int64_t group_origin =
      kernel::cuda::keep_in_register(segments.group_offset(place.slice, first_group));
  const int first = begin + static_cast<int>((thread_in_block() - origin - begin) & (kThreads - 1));
  for_each_batch<kBatch>({first, end, kThreads}, [&](int start, auto count) {
    constexpr int kCount = decltype(count)::value;
    Row batch[kCount];
    typename Mapper::Shared shared[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int element = start + i * kThreads;
      const auto row = by_width.quotient(element);
      const int slot = labels[row];
      batch[i] = mapper.input().load(origin + element);
      shared[i] = mapper.share(first_group + slot, group_origin + (element + (slot - row) * width));
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int element = start + i * kThreads;
      mapper.write(origin + element, shared[i], batch[i],
                   tile.first_row + by_width.quotient(element));
    }
  });
}

// Needs an indptr, no order, and 2 to kMaxFlatWidth columns.
template <class Mapper>
void map_flat(const Mapper& mapper, const kernel::CudaContext& context) {
  const Segments& segments = mapper.params.segments;
  const auto most = static_cast<int>(kMaxFlatElements / segments.width);
  Grid grid = Grid::across(1, {}, /*threads=*/1);
  grid = grid.split(segments.items(), segments.slices, std::max(most / 8, 1), most);
  launch_dependent(map_flat_tiles<Mapper>, grid.blocks(segments.slices), kThreads, context, mapper,
                   with_edges(grid, segments, context), kernel::FastDivisor(segments.width),
                   context.faults);
}

}  // namespace offgrid::segment::cuda
