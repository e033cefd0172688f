// Reduction over an indptr, for rows of several columns. A team walks its share of the tile, reading
// rows straight from global memory, and finishes the groups that lie wholly inside that share.
#pragma once

#include <cstdint>

#include "segment/cuda/carries.cuh"

#ifndef OG_RU
#define OG_RU 6
#endif

namespace offgrid::segment::cuda {

constexpr int kMaxWideItems = 4096;

// As many rows in flight as 64 registers leave room for.
template <class Reducer>
constexpr int reduce_batch() {
  constexpr int kRowBytes = sizeof(typename Reducer::Input::Row);
  if (kRowBytes != kernel::cuda::kAccessBytes) {
    return kRowBytes < kernel::cuda::kAccessBytes ? 8 : 2;
  }
  return sizeof(typename Reducer::State) > 32 ? 4 : OG_RU;
}

// Adds `count` rows, all of whose loads are in flight before the first is used.
template <class Reducer>
__device__ __forceinline__ void add_batch(const Reducer& reducer, const RowAddresses& rows,
                                          int first, int count, typename Reducer::State& state) {
  constexpr int kBatch = reduce_batch<Reducer>();
  typename Reducer::Input::Row batch[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (i < count) {
      batch[i] = reducer.input().load(rows.offset(rows.locate(first + i)));
    }
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (i < count) {
      reducer.add(state, batch[i], static_cast<uint32_t>(rows.position(rows.locate(first + i))));
    }
  }
}

template <class Reducer>
__global__ void __launch_bounds__(kThreads, 4)
    reduce_wide_tiles(const __grid_constant__ Reducer reducer, const Grid grid,
                      const Carries<typename Reducer::State> carries,
                      const kernel::FaultSink faults) {
  using State = typename Reducer::State;
  __shared__ SharedStates<State> heads;
  __shared__ union {
    uint32_t positions[kMaxWideItems + 1];  // followed by the ends: each item is one or the other
    TailScan<Reducer> scan;
  } shared;

  const Segments& segments = reducer.params.segments;
  const Place place = grid.place();
  const Tile tile = find_tile(segments, place.tile, grid.tile_items());
  const int staged = stage_positions(segments, tile, shared.positions);
  auto* ends = reinterpret_cast<uint16_t*>(shared.positions + staged);
  if (!carries.open(segments, place, tile, stage_ends(segments, tile, ends, faults))) {
    return;
  }

  const auto finish = [&](const State& state, int slot, int count) {
    const int64_t group = tile.first_slot + slot - 1;
    reducer.finish(state, {group, segments.group_offset(place.slice, group) + place.column, count});
  };
  const RowAddresses rows(segments, place, tile, shared.positions);
  Cursor cursor(tile, ends, place.team * grid.team_items, place.active ? grid.team_items : 0);
  const int head_slot = cursor.slot;
  State state = Reducer::identity();
  int end = ends[cursor.slot];
  while (cursor.left > 0) {
    const int count = lesser(lesser(end - cursor.row, cursor.left), reduce_batch<Reducer>());
    add_batch(reducer, rows, cursor.row, count, state);
    cursor.row += count;
    cursor.left -= count;
    if (cursor.row == end && cursor.left > 0) {
      if (cursor.slot == head_slot) {
        heads.set(thread_in_block(), state);
      } else {
        finish(state, cursor.slot, end - ends[cursor.slot - 1]);
      }
      state = Reducer::identity();
      end = ends[++cursor.slot];
      --cursor.left;
    }
  }
  const int head_count = head_slot > 0 ? ends[head_slot] - ends[head_slot - 1] : 0;
  __syncthreads();
  state = shared.scan.run(state, cursor.slot, place.active, grid.lanes);

  const int64_t carry = Carries<State>::at(grid, place, place.tile);
  if (place.active && place.team == grid.teams - 1) {
    carries.tails[carry] = state;
  }
  if (cursor.slot != head_slot) {
    State head = heads.get(thread_in_block());
    if (place.team > 0) {
      head = Reducer::merge(shared.scan.tails.get(thread_in_block() - grid.lanes), head);
    }
    if (head_slot == 0) {
      carries.heads[carry] = head;
    } else {
      finish(head, head_slot, head_count);
    }
  }
}

template <int kPackWidth, class Reducer>
void reduce_wide(const Reducer& reducer, const kernel::CudaContext& context) {
  const int kMaxTeamItems = knob("OG_RK", 128);
  const Segments& segments = reducer.params.segments;
  const Grid across = Grid::across(segments.width, kPackWidth);
  const int most = std::min(kMaxWideItems / across.teams, kMaxTeamItems);
  reduce_and_join(reduce_wide_tiles<Reducer>, reducer,
                  across.split(segments.items(), segments.slices, 16, most), context);
}

}  // namespace offgrid::segment::cuda
