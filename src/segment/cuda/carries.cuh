// Joins the parts of groups that cross from team to team, and from tile to tile.
//
// A team's walk leaves a head (the end of the first group that it closes) and a tail (the start of
// the group left open). A scan joins these across the block; the tile's own head and tail go to
// memory, and a second kernel joins those. Every merge is in row order, so results repeat bit for
// bit, with no atomics and no zero fill.
#pragma once

#include <cstdint>

#include "segment/cuda/tiles.cuh"

namespace offgrid::segment::cuda {

// A state for each thread, word by word, so that a warp's accesses never share a bank.
template <class State, int kCount = kThreads>
class SharedStates {
 public:
  __device__ __forceinline__ void set(int thread, const State& state) {
    const auto parts = kernel::cuda::bit_cast<Parts>(state);
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      words_[i][thread] = parts.word[i];
    }
  }

  [[nodiscard]] __device__ __forceinline__ State get(int thread) const {
    Parts parts;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      parts.word[i] = words_[i][thread];
    }
    return kernel::cuda::bit_cast<State>(parts);
  }

 private:
  using Word = std::conditional_t<sizeof(State) % sizeof(uint4) == 0, uint4, uint32_t>;
  static constexpr int kWords = sizeof(State) / sizeof(Word);
  struct Parts {
    Word word[kWords];
  };

  Word words_[kWords][kCount];
};

template <class Reducer, int kCount = kThreads>
struct TailScan {
  using State = typename Reducer::State;

  SharedStates<State, kCount> tails;
  uint16_t slots[kCount];

  // Called by the whole block. Returns what this and earlier teams added to the slot that this one
  // left open; other teams' results are then in `tails`.
  __device__ __forceinline__ State run(State tail, int slot, bool active, int lanes) {
    const int thread = thread_in_block();
    slots[thread] = static_cast<uint16_t>(slot);
    tails.set(thread, tail);
    __syncthreads();
    for (int distance = lanes;; distance *= 2) {
      const bool joins = active && thread >= distance && slots[thread - distance] == slot;
      if (joins) {
        tail = Reducer::merge(tails.get(thread - distance), tail);
      }
      if (__syncthreads_or(joins ? 1 : 0) == 0) {
        return tail;
      }
      if (joins) {
        tails.set(thread, tail);
      }
      __syncthreads();
    }
  }
};

template <class State>
struct Carries {
  int64_t* head_slots;  // [tiles]: the first slot that closes in each tile, or 0
  State* heads;         // [slices, tiles, packs]
  State* tails;

  static __device__ __forceinline__ int64_t at(const Grid& grid, const Place& place, int64_t tile) {
    return (place.slice * grid.tiles + tile) * grid.packs + place.pack;
  }

  // Called by the whole block. Returns whether the tile has any rows of a group to reduce.
  [[nodiscard]] __device__ __forceinline__ bool open(const Segments& segments, const Place& place,
                                                     const Tile& tile, bool valid) const {
    if (place.slice == 0 && place.pack == 0 && place.team == 0) {
      head_slots[place.tile] = valid && tile.closed > 0 ? tile.first_slot : 0;
    }
    return valid && (tile.closed > 0 || segments.slot_is_group(tile.first_slot));
  }
};

constexpr int kJoinThreads = 512;

// A team owns the group that heads one tile, and merges the tails before it. A hub that spans many
// tiles is shared out among all the block's teams instead.
template <class Reducer>
__global__ void __launch_bounds__(kJoinThreads)
    fix_up_carries(const __grid_constant__ Reducer reducer, const Grid tiled, const Grid grid,
                   const Carries<typename Reducer::State> carries) {
  using State = typename Reducer::State;
  constexpr int kShortSpan = 16;
  __shared__ SharedStates<State, kJoinThreads> parts;
  __shared__ int spans[kJoinThreads];
  kernel::cuda::take_turn();

  const Segments& segments = reducer.params.segments;
  const Place place = grid.place();
  const auto merge_tails = [&](int64_t begin, int64_t end) {
    State state = Reducer::identity();
#pragma unroll 4
    for (int64_t tile = begin; tile < end; ++tile) {
      state = Reducer::merge(state, carries.tails[Carries<State>::at(tiled, place, tile)]);
    }
    return state;
  };

  const int64_t first_tile = place.tile * grid.teams;
  const int64_t tile = first_tile + place.team;
  const int64_t slot = place.active && tile < tiled.tiles ? carries.head_slots[tile] : 0;
  const int64_t first_row = slot > 0 ? segments.indptr[slot - 1] : 0;
  // Clamped, since a bad indptr can put the group's start anywhere.
  const auto start_tile = kernel::clamp<int64_t>((first_row + slot) / tiled.tile_items(), 0, tile);
  const int span = slot > 0 ? static_cast<int>(tile - start_tile) : 0;
  State before = merge_tails(span <= kShortSpan ? tile - span : tile, tile);

  if (place.lane == 0) {
    spans[place.team] = span;
  }
  if (__syncthreads_or(span > kShortSpan ? 1 : 0) != 0) {
    for (int owner = 0; owner < grid.teams; ++owner) {
      if (spans[owner] <= kShortSpan) {
        continue;
      }
      const int64_t end = first_tile + owner;
      const int share = ceil_div(spans[owner], grid.teams);
      const int64_t begin = end - spans[owner] + static_cast<int64_t>(place.team) * share;
      if (place.active) {
        parts.set(thread_in_block(), merge_tails(begin, min(begin + share, end)));
      }
      __syncthreads();
      if (place.active && place.team == owner) {
        for (int team = 0; team * share < spans[owner]; ++team) {
          before = Reducer::merge(before, parts.get(team * grid.lanes + place.lane));
        }
      }
      __syncthreads();
    }
  }
  if (slot > 0) {
    reducer.finish(Reducer::merge(before, carries.heads[Carries<State>::at(tiled, place, tile)]),
                   {slot - 1, segments.group_offset(place.slice, slot - 1) + place.column,
                    segments.indptr[slot] - first_row});
  }
}

// Runs a kernel that reduces tiles, then the one that joins them.
template <class Reducer, class Kernel>
void reduce_and_join(Kernel* reduce, const Reducer& reducer, const Grid& grid,
                     const kernel::CudaContext& context) {
  using State = typename Reducer::State;
  const Segments& segments = reducer.params.segments;
  const int64_t states = segments.slices * grid.tiles * grid.packs;
  auto* head_slots = context.scratch->take<int64_t>(grid.tiles);
  auto* heads = context.scratch->take<State>(2 * states);
  const Carries<State> carries{head_slots, heads, heads + states};
  launch_dependent(reduce, grid.blocks(segments.slices), kThreads, context, reducer, grid, carries,
                   context.faults);
  if (grid.tiles > 1) {
    const Grid joins =
        Grid::across(segments.width, grid.packing, kJoinThreads).split(grid.tiles, 1, 1, 1);
    launch_dependent(fix_up_carries<Reducer>, joins.blocks(segments.slices), kJoinThreads, context,
                     reducer, grid, joins, carries);
  }
}

}  // namespace offgrid::segment::cuda
