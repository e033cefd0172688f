// Reductions and maps over an indptr in one launch, for problems so small that the merge path's
// search and its second kernel would take most of their time.
//
// A block owns a few whole groups, and one chunk of the columns. It deals its teams out to them in
// proportion to their lengths, so a team has one run of rows of one group. A scan joins the runs.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>

#include "segment/cuda/carries.cuh"
#include "segment/cuda/choices.h"
#include "segment/cuda/walks.cuh"

namespace offgrid::segment::cuda {

// A tile is `tile_groups` of the groups [first, end). Those numbered -1 and Segments::groups hold
// the rows of no group.
struct GroupGrid {
  Grid grid;
  int tile_groups;
  int64_t first;
  int64_t end;
};

// The sorted rows [begin, end), which all belong to one group.
struct Rows {
  int64_t group;
  int begin;
  int end;
};

// A team's rows.
struct Run : Rows {
  int slot;  // the group's place in the tile
  int group_rows;
  bool is_last;  // of the group's runs
  bool active;

  // Called by the whole block. Together the tiles check every offset; one that is bad gives false.
  __device__ __forceinline__ bool find(const Segments& segments, const GroupGrid& tiling,
                                       const Place& place, const kernel::FaultSink& faults) {
    __shared__ int starts[kGroupThreads / 2 + 1];
    const int64_t first = tiling.first + place.tile * tiling.tile_groups;
    const auto count = static_cast<int>(min<int64_t>(tiling.tile_groups, tiling.end - first));
    bool valid = true;
    if (const int64_t i = first + thread_in_block(); thread_in_block() <= count) {
      int64_t offset = i < 0 ? 0 : segments.rows;
      if (kernel::in_range(i, segments.groups + 1)) {
        offset = segments.indptr[i];
        valid = segments.check_offset(i, offset, faults);
      }
      starts[thread_in_block()] = static_cast<int>(offset);
    }
    if (__syncthreads_and(valid ? 1 : 0) == 0) {
      return false;
    }

    // Each group gets a team, and another for every multiple of `step` that its rows pass.
    const int base = starts[0];
    const int step = (starts[count] - base) / (tiling.grid.teams - count) + 1;
    slot = 0;
    for (int high = min(count, place.team); slot < high;) {
      const int middle = (slot + high + 1) / 2;
      if (starts[middle] - base < (place.team - middle + 1) * step) {
        slot = middle;
      } else {
        high = middle - 1;
      }
    }
    active = place.active && slot < count;
    const int start = starts[slot];
    const int stop = starts[min(slot + 1, count)];
    const int from = base + (place.team - slot) * step;
    group = first + slot;
    begin = max(from, start);
    end = active ? min(from + step, stop) : begin;
    group_rows = stop - start;
    is_last = active && from + step > stop;
    return true;
  }
};

// Those of a batch of sorted rows. Rows past the end repeat the last, so that no load needs a
// branch, in which the thread would wait for it.
template <int kBatch>
struct Positions {
  uint32_t of[kBatch];

  __device__ __forceinline__ Positions(const Segments& segments, int first, int end) {
    for_first<kBatch>(kBatch, [&](int i) { of[i] = min(first + i, end - 1); });
    if (segments.order != nullptr) {
      const auto last = static_cast<uint32_t>(segments.rows - 1);
      for_first<kBatch>(kBatch, [&](int i) { of[i] = __ldg(segments.order + of[i]); });
      for_first<kBatch>(kBatch, [&](int i) { of[i] = min(of[i], last); });
    }
  }
};

// Unless the reducer follows edges, the operands must have fewer than 2^32 elements.
template <class Reducer>
__device__ __forceinline__ typename Reducer::State reduce_run(const Reducer& reducer,
                                                              const Place& place, const Rows& run) {
  constexpr int kBatch = Walk<Reducer>::batch();
  const Segments& segments = reducer.params.segments;
  const auto each = [](const auto& visit) { for_first<kBatch>(kBatch, visit); };
  typename Reducer::State state = Reducer::identity();
  typename Walk<Reducer>::Row loaded[kBatch];
  if constexpr (kFollowsEdges<Reducer>) {
    const auto lane = reducer.lane(place.column);
    const auto last_node = static_cast<uint32_t>(reducer.params.nodes - 1);
    state = reducer.open(lane, run.group);
#pragma unroll 1
    for (int first = run.begin; first < run.end; first += kBatch) {
      uint32_t nodes[kBatch];
      each([&](int i) {
        nodes[i] = __ldg(reducer.params.neighbours + min(first + i, run.end - 1));
      });
      const Positions<kBatch> edges(segments, first, run.end);
      each([&](int i) {
        nodes[i] = min(nodes[i], last_node);
        loaded[i] = reducer.load(lane, nodes[i], edges.of[i]);
      });
      each([&](int i) { reducer.complete(loaded[i], lane, nodes[i], edges.of[i]); });
      for_first<kBatch>(run.end - first,
                        [&](int i) { reducer.add(state, loaded[i], edges.of[i]); });
    }
  } else {
    const auto origin = static_cast<uint32_t>(segments.row_offset(place.slice, 0) + place.column);
    const auto width = static_cast<uint32_t>(segments.width);
#pragma unroll 1
    for (int first = run.begin; first < run.end; first += kBatch) {
      const Positions<kBatch> positions(segments, first, run.end);
      each([&](int i) { loaded[i] = reducer.input().load(origin + positions.of[i] * width); });
      for_first<kBatch>(run.end - first,
                        [&](int i) { reducer.add(state, loaded[i], positions.of[i]); });
    }
  }
  return state;
}

template <class Reducer>
__global__ void __launch_bounds__(kGroupThreads, 2)
    reduce_groups(const __grid_constant__ Reducer reducer, const GroupGrid tiling,
                  const kernel::FaultSink faults) {
  __shared__ TailScan<Reducer, kGroupThreads> scan;
  const Segments& segments = reducer.params.segments;
  const Place place = tiling.grid.place();
  kernel::cuda::take_turn();
  Run run{};
  if (!run.find(segments, tiling, place, faults)) {
    return;
  }
  const auto state = scan.run(run.active ? reduce_run(reducer, place, run) : Reducer::identity(),
                              run.slot, run.active, tiling.grid.lanes);
  if (run.is_last) {
    reducer.finish(state, {run.group, segments.group_offset(place.slice, run.group) + place.column,
                           run.group_rows});
  }
}

template <class Mapper>
__global__ void __launch_bounds__(kGroupThreads, 2)
    map_groups(const __grid_constant__ Mapper mapper, const GroupGrid tiling,
               const kernel::FaultSink faults) {
  using Row = typename Mapper::Input::Row;
  constexpr int kBatch = sizeof(Row) > kernel::cuda::kAccessBytes ? 2 : 4;
  const Segments& segments = mapper.params.segments;
  const Place place = tiling.grid.place();
  kernel::cuda::take_turn();
  Run run{};
  if (!run.find(segments, tiling, place, faults) || run.begin == run.end) {
    return;
  }
  const auto offset_of = [&](int64_t position) {
    return segments.row_offset(place.slice, position) + place.column;
  };
  if (!kernel::in_range(run.group, segments.groups)) {
#pragma unroll 1
    for (int row = run.begin; row < run.end; ++row) {
      mapper.clear(offset_of(segments.position(row)));
    }
    return;
  }
  const auto shared =
      mapper.share(run.group, segments.group_offset(place.slice, run.group) + place.column);
#pragma unroll 1
  for (int first = run.begin; first < run.end; first += kBatch) {
    const Positions<kBatch> positions(segments, first, run.end);
    Row batch[kBatch];
    for_first<kBatch>(kBatch,
                      [&](int i) { batch[i] = mapper.input().load(offset_of(positions.of[i])); });
    for_first<kBatch>(run.end - first, [&](int i) {
      mapper.write(offset_of(positions.of[i]), shared, batch[i], positions.of[i]);
    });
  }
}

// Empty where the merge path is the better choice.
template <class T, class W>
std::optional<GroupGrid> tile_groups(const Segments& segments, bool maps) {
  const GroupShape shape = group_shape(segments, W::kLanes, sizeof(T), maps);
  if (shape.lanes == 0) {
    return std::nullopt;
  }
  Grid grid = Grid::across(segments.width, kPackingOf<W>, kGroupThreads, shape.lanes);
  const auto groups = static_cast<int>(
      std::clamp<int64_t>(std::llround(grid.teams * shape.groups_per_team), 1, grid.teams / 2));
  const int64_t more = maps ? 1 : 0;
  grid.tiles = ceil_div<int64_t>(segments.groups + 2 * more, groups);
  return GroupGrid{grid, groups, -more, segments.groups + more};
}

// Returns false if there is no tiling.
template <class Functor>
bool run_by_group(void (*entry)(Functor, GroupGrid, kernel::FaultSink), const Functor& functor,
                  const std::optional<GroupGrid>& tiling, const kernel::CudaContext& context) {
  if (tiling.has_value()) {
    launch_dependent(entry, tiling->grid.blocks(functor.params.segments.slices), kGroupThreads,
                     context, functor, *tiling, context.faults);
  }
  return tiling.has_value();
}

}  // namespace offgrid::segment::cuda
