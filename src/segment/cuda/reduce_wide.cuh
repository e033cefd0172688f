// Reduction over an indptr, for rows of several columns. A team walks its share of the tile,
// reading rows straight from global memory, and finishes the groups that lie wholly inside that
// share.
#pragma once

#include <cstdint>

#include "segment/cuda/carries.cuh"
#include "segment/cuda/choices.h"
#include "segment/cuda/walks.cuh"

namespace offgrid::segment::cuda {

constexpr int kMaxWideItems = 4096;

// A closer takes each group that lies wholly inside a team's share, on tile rows [begin, end). It
// may ask to see those rows again before the walk goes on; this one never does.
struct FinishGroups {
  static constexpr int kBlocksPerSm = 4;

  template <class Reducer>
  static __device__ __forceinline__ void close(const Reducer& reducer,
                                               const typename Reducer::State& state,
                                               const Group& group, int /*begin*/, int /*end*/) {
    reducer.finish(state, group);
  }
  static __device__ __forceinline__ int rows_wanted() { return 0; }
  static __device__ __forceinline__ int take_rows(int /*count*/) { return 0; }
  template <class Reducer, class Row>
  static __device__ __forceinline__ void revisit(const Reducer& /*reducer*/,
                                                 const Walk<Reducer>& /*walk*/,
                                                 const Row& /*loaded*/, int /*row*/) {}
};

// Each turn of the walk loads a batch of rows before it uses any. Teams that share a warp share
// that wait too, whether they are reducing rows or revisiting them.
template <class Reducer, class Closer>
__global__ void __launch_bounds__(kThreads, Closer::kBlocksPerSm)
    reduce_wide_tiles(const __grid_constant__ Reducer reducer, const Grid grid,
                      const Carries<typename Reducer::State> carries,
                      const kernel::FaultSink faults) {
  using State = typename Reducer::State;
  __shared__ SharedStates<State> heads;
  __shared__ union {
    alignas(
        8) uint32_t rows[kMaxWideItems + 1];  // followed by the ends: each item is one or the other
    TailScan<Reducer> scan;
  } shared;
  kernel::cuda::take_turn();

  const Segments& segments = reducer.params.segments;
  const Place place = grid.place();
  const Tile tile = find_tile(segments, grid, place.tile);
  const int staged = Walk<Reducer>::stage(reducer, tile, shared.rows);
  auto* ends = reinterpret_cast<uint16_t*>(shared.rows + staged);
  if (!carries.open(segments, place, tile, stage_ends(segments, tile, ends, faults))) {
    return;
  }

  const auto group_at = [&](int slot, int count) -> Group {
    const int64_t id = tile.first_slot + slot - 1;
    return {id, segments.group_offset(place.slice, id) + place.column, count};
  };
  const Walk<Reducer> walk(reducer, place, tile, shared.rows);
  Cursor cursor(tile, ends, place.team * grid.team_items, place.active ? grid.team_items : 0);
  const int head_slot = cursor.slot;
  State state = walk.open(reducer, tile.first_slot + cursor.slot - 1);
  int end = ends[cursor.slot];
  Closer closer;
  while (cursor.left > 0 || closer.rows_wanted() > 0) {
    constexpr int kBatch = Walk<Reducer>::batch();
    const bool revisits = closer.rows_wanted() > 0;
    const int count =
        min(revisits ? closer.rows_wanted() : min(end - cursor.row, cursor.left), kBatch);
    const int first = revisits ? closer.take_rows(count) : cursor.row;
    typename Walk<Reducer>::Row batch[kBatch];
    for_first<kBatch>(count, [&](int i) { batch[i] = walk.load(reducer, first + i); });
    for_first<kBatch>(count, [&](int i) { walk.complete(reducer, batch[i], first + i); });
    if (revisits) {
      for_first<kBatch>(count, [&](int i) { closer.revisit(reducer, walk, batch[i], first + i); });
    } else {
      for_first<kBatch>(count, [&](int i) {
        reducer.add(state, batch[i], static_cast<uint32_t>(walk.position(first + i)));
      });
      cursor.row += count;
      cursor.left -= count;
    }
    if (!revisits && cursor.row == end && cursor.left > 0) {
      if (cursor.slot == head_slot) {
        heads.set(thread_in_block(), state);
      } else {
        const int begin = ends[cursor.slot - 1];
        closer.close(reducer, state, group_at(cursor.slot, end - begin), begin, end);
      }
      state = walk.open(reducer, tile.first_slot + cursor.slot);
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
      reducer.finish(head, group_at(head_slot, head_count));
    }
  }
}

template <class Reducer>
Grid wide_grid(const Segments& segments, Packing packing, int blocks_per_sm,
               const kernel::CudaContext& context) {
  constexpr int kMaxTeamItems = 128;
  const Grid across = Grid::across(segments.width, packing);
  const int most =
      std::min(kMaxWideItems / Walk<Reducer>::kWordsPerRow / across.teams, kMaxTeamItems);
  const int items = team_items(segments.items() * segments.slices * across.chunks, across.teams,
                               most, blocks_per_sm);
  return with_edges(across.split(segments.items(), segments.slices, items, items), segments,
                    context);
}

template <class W, class Reducer>
void reduce_wide(const Reducer& reducer, const kernel::CudaContext& context) {
  reduce_and_join(reduce_wide_tiles<Reducer, FinishGroups>, reducer,
                  wide_grid<Reducer>(reducer.params.segments, kPackingOf<W>,
                                     FinishGroups::kBlocksPerSm, context),
                  context);
}

}  // namespace offgrid::segment::cuda
