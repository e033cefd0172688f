// The backward pass of min and max, for rows in sorted order that vectors do not fit. Most of the
// gradient is zero. So a block clears its tile in shared memory, puts the winners of its groups
// there, and copies it out in whole vectors, heedless of where rows end.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/kernel/fast_divisor.h"
#include "segment/cuda/tiles.cuh"
#include "segment/kernels.h"

namespace offgrid::segment::cuda {

constexpr int kPlacedBytes = 24 << 10;
constexpr int kMostPlacedItems = 2048;

// T is any type of the elements' size.
template <class T>
__global__ void __launch_bounds__(kThreads)
    place_in_tiles(const __grid_constant__ GatherParams params, const Grid grid,
                   const kernel::FastDivisor by_width, const kernel::FaultSink faults) {
  constexpr int kPerVector = sizeof(uint4) / sizeof(T);
  constexpr int kBatch = 2;
  __shared__ uint4 vectors[kPlacedBytes / sizeof(uint4) + 1];
  __shared__ uint16_t ends[kMostPlacedItems + 1];
  kernel::cuda::take_turn();
  const Segments& segments = params.segments;
  const Place place = grid.place</*kOneColumn=*/true>();
  const Tile tile = find_tile(segments, grid, place.tile);
  const int64_t origin = segments.row_offset(place.slice, tile.first_row);
  const auto begin = static_cast<int>(origin % kPerVector);
  const int end = begin + tile.rows * by_width.value;
  for (int i = thread_in_block(); i * kPerVector < end; i += kThreads) {
    vectors[i] = {};
  }
  if (!stage_ends(segments, tile, ends, faults)) {
    return;
  }

  T* elements = reinterpret_cast<T*>(vectors);
  const int64_t group_origin = segments.group_offset(place.slice, tile.first_slot - 1);
  const auto results =
      static_cast<int>(min<int64_t>(tile.closed, segments.groups - tile.first_slot) + 1) *
      by_width.value;
  for (int first = (tile.first_slot == 0 ? by_width.value : 0) + thread_in_block(); first < results;
       first += kBatch * kThreads) {
    const int count = ceil_div(results - first, kThreads);
    int64_t winners[kBatch];
    T values[kBatch];
    for_first<kBatch>(count, [&](int i) {
      winners[i] = __ldg(params.arg + group_origin + first + i * kThreads);
      values[i] = __ldg(static_cast<const T*>(params.src) + group_origin + first + i * kThreads);
    });
    for_first<kBatch>(count, [&](int i) {
      const int result = first + i * kThreads;
      const int slot = by_width.quotient(result);
      if (winners[i] >= tile.first_row + (slot > 0 ? ends[slot - 1] : 0) &&
          winners[i] < tile.first_row + ends[slot]) {
        const auto row = static_cast<int>(winners[i] - tile.first_row);
        elements[begin + result + (row - slot) * by_width.value] = values[i];
      }
    });
  }
  __syncthreads();

  T* out = static_cast<T*>(params.out) + (origin - begin);
  const int first_whole = min(ceil_div(begin, kPerVector) * kPerVector, end);
  const int end_whole = max(end / kPerVector * kPerVector, first_whole);
  for (int i = first_whole / kPerVector + thread_in_block(); i < end_whole / kPerVector;
       i += kThreads) {
    __stcs(reinterpret_cast<uint4*>(out) + i, vectors[i]);
  }
  if (const int i = begin + thread_in_block(); i < first_whole) {
    out[i] = elements[i];
  }
  if (const int i = end_whole + thread_in_block(); i < end) {
    out[i] = elements[i];
  }
}

// Needs an indptr, no order, and room for several rows.
template <class T>
void place_sorted(const GatherParams& params, const kernel::CudaContext& context) {
  const Segments& segments = params.segments;
  const auto most = static_cast<int>(
      std::min<int64_t>(kPlacedBytes / (segments.width * sizeof(T)), kMostPlacedItems));
  const Grid grid = Grid::across(1, {}, /*threads=*/1)
                        .split(segments.items(), segments.slices, std::max(most / 2, 1), most);
  launch_dependent(place_in_tiles<T>, grid.blocks(segments.slices), kThreads, context, params,
                   with_edges(grid, segments, context), kernel::FastDivisor(segments.width),
                   context.faults);
}

}  // namespace offgrid::segment::cuda
