// Reduction over an indptr, for rows of one column. A team is then a single thread, whose own loads
// and stores would not coalesce. So the block copies the tile's rows to shared memory, each thread
// walks its share without branching and leaves the groups' states there, and the block finishes
// them together.
#pragma once

#include <cstddef>
#include <cstdint>

#include "segment/cuda/carries.cuh"

namespace offgrid::segment::cuda {

// An item takes a row, or a state and an end. An odd number of them per thread spreads the banks.
template <class Reducer>
struct ColumnTile {
  using State = typename Reducer::State;
  using Row = typename Reducer::Input::Row;
  static constexpr int kItemBytes = max(sizeof(Row), sizeof(State) + sizeof(uint16_t));
  static constexpr int kThreadItems = (144 / kItemBytes - 1) | 1;
  static constexpr int kBytes = kThreads * kThreadItems * kItemBytes + sizeof(uint16_t);
  static_assert(sizeof(State) % alignof(Row) == 0);
};

// Called by the whole block, without a barrier.
template <int kThreadItems, class Input, class Locate>
__device__ __forceinline__ void stage_rows(const Input& input, int count, const Locate& offset_of,
                                           typename Input::Row* rows) {
  constexpr int kBatch = min(kThreadItems, 12);
  for (int first = thread_in_block(); first < count; first += kBatch * kThreads) {
    typename Input::Row batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kThreads < count) {
        batch[i] = input.load(offset_of(int64_t{first} + int64_t{i} * kThreads));
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kThreads < count) {
        rows[first + i * kThreads] = batch[i];
      }
    }
  }
}

template <class Reducer>
__global__ void __launch_bounds__(kThreads, 5)
    reduce_column_tiles(const __grid_constant__ Reducer reducer, const Grid grid,
                        const Carries<typename Reducer::State> carries,
                        const kernel::FaultSink faults) {
  using Layout = ColumnTile<Reducer>;
  using State = typename Reducer::State;
  __shared__ __align__(16) std::byte storage[Layout::kBytes];
  __shared__ TailScan<Reducer> scan;
  kernel::cuda::take_turn();

  const Segments& segments = reducer.params.segments;
  const int thread = thread_in_block();
  const Place place = grid.place<true>();
  const Tile tile = find_tile(segments, grid, place.tile);
  auto* states = reinterpret_cast<State*>(storage);
  auto* rows = reinterpret_cast<typename Layout::Row*>(states + tile.closed);
  auto* ends = reinterpret_cast<uint16_t*>(rows + tile.rows);

  if (thread < tile.closed) {
    kernel::prefetch(segments.indptr.address(tile.first_slot + thread));
  }
  const int64_t origin = place.slice * segments.rows;
  if (segments.order == nullptr) {
    // One request for each cache line puts the whole tile in flight at once.
    constexpr int kLineRows = 128 / sizeof(typename Layout::Row);
    const int64_t first = origin + tile.first_row;
    if (thread * kLineRows < tile.rows) {
      reducer.input().prefetch(first + thread * kLineRows);
    }
    stage_rows<Layout::kThreadItems>(
        reducer.input(), tile.rows, [&](int64_t row) { return first + row; }, rows);
  } else {
    stage_rows<Layout::kThreadItems>(
        reducer.input(), tile.rows,
        [&](int64_t row) { return origin + segments.position(tile.first_row + row); }, rows);
  }
  if (!carries.open(segments, place, tile, stage_ends(segments, tile, ends, faults))) {
    return;
  }

  Cursor cursor(tile, ends, thread * grid.team_items, grid.team_items);
  const int head_slot = cursor.slot;
  State state = Reducer::identity();
  int end = ends[cursor.slot];
#pragma unroll 4
  for (int item = 0; item < cursor.left; ++item) {
    if (cursor.row < end) {
      reducer.add(state, rows[cursor.row],
                  static_cast<uint32_t>(segments.position(tile.first_row + cursor.row)));
      ++cursor.row;
    } else {
      states[cursor.slot] = state;
      state = Reducer::identity();
      end = ends[++cursor.slot];
    }
  }
  state = scan.run(state, cursor.slot, true, 1);

  const int64_t carry = place.slice * grid.tiles + place.tile;
  if (thread == kThreads - 1) {
    carries.tails[carry] = state;
  }
  if (cursor.slot != head_slot && thread > 0) {
    states[head_slot] = Reducer::merge(scan.tails.get(thread - 1), states[head_slot]);
  }
  __syncthreads();
  for (int slot = thread; slot < tile.closed; slot += kThreads) {
    const int64_t group = tile.first_slot + slot - 1;
    if (slot == 0) {
      carries.heads[carry] = states[0];
    } else {
      reducer.finish(states[slot],
                     {group, place.slice * segments.groups + group, ends[slot] - ends[slot - 1]});
    }
  }
}

template <class Reducer>
void reduce_column(const Reducer& reducer, const kernel::CudaContext& context) {
  constexpr int kMost = ColumnTile<Reducer>::kThreadItems;
  const Segments& segments = reducer.params.segments;
  const Grid grid = Grid::across(1, {}).split(segments.items(), segments.slices, 7, kMost);
  reduce_and_join(reduce_column_tiles<Reducer>, reducer, with_edges(grid, segments, context),
                  context);
}

}  // namespace offgrid::segment::cuda
