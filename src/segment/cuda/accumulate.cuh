// Runs an accumulation of fold_runs.cuh over an unsorted index, with atomics. The kernels differ in
// how they keep many rows from queueing at one address.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "segment/cuda/accumulations.cuh"
#include "segment/cuda/buckets.cuh"
#include "segment/cuda/choices.h"
#include "segment/cuda/deal_to_windows.cuh"
#include "segment/cuda/fold_runs.cuh"
#include "segment/cuda/hot_groups.cuh"
#include "segment/cuda/hub_copies.cuh"

namespace offgrid::segment::cuda {

template <class Cell>
struct Cells {
  Cell* values;   // [slices, groups, pitch]
  int64_t pitch;  // the width, rounded up to the accumulation's kColumns
  Word* counts;   // [groups], or null

  [[nodiscard]] __device__ __forceinline__ Cell* column(const Segments& segments,
                                                        const Place& place, int64_t group) const {
    return values + (place.slice * segments.groups + group) * pitch + place.column;
  }
};

constexpr int kSharedCells = 2048;

// With kShared, a block collects in shared memory first, so that few groups do not make every block
// queue at the same addresses.
template <class Accumulation, bool kShared>
__global__ void __launch_bounds__(kThreads, Accumulation::kBlocksPerSm)
    accumulate(const __grid_constant__ Accumulation accumulation, const Grid grid,
               const Window window, const Cells<typename Accumulation::Cell> cells,
               const kernel::FaultSink faults) {
  using Cell = typename Accumulation::Cell;
  const Segments& segments = accumulation.segments();
  const Place place = grid.place();
  Cell* column_cells = cells.column(segments, place, window.first);
  const bool counts = cells.counts != nullptr && place.slice == 0 && place.column == 0;
  const auto commit = [&](int group, Cell cell, unsigned rows) {
    Accumulation::commit(column_cells + group * segments.width, cell, false);
    if (counts) {
      atomicAdd(cells.counts + window.first + group, Word{rows});
    }
  };

  if constexpr (kShared) {
    __shared__ Cell block_cells[kSharedCells];
    __shared__ unsigned block_counts[kSharedCells];
    for (int i = thread_in_block(); i < segments.groups * grid.lanes; i += kThreads) {
      block_cells[i] = 0;
      block_counts[i] = 0;
    }
    __syncthreads();
    fold_runs(accumulation, grid, place, window, faults, [&](int group, Cell cell, unsigned rows) {
      Accumulation::commit(block_cells + group * grid.lanes + place.lane, cell, true);
      if (counts) {
        atomicAdd(block_counts + group, rows);
      }
    });
    __syncthreads();
    for (int group = place.team; place.active && group < segments.groups; group += grid.teams) {
      const Cell cell = block_cells[group * grid.lanes + place.lane];
      if (cell != 0 || block_counts[group] != 0) {
        commit(group, cell, block_counts[group]);
      }
    }
  } else {
    fold_runs(accumulation, grid, place, window, faults, commit);
  }
}

// The same for the sum of one column, which passes through the block's hot groups.
template <class Accumulation>
__global__ void __launch_bounds__(kThreads, Accumulation::kBlocksPerSm)
    sum_column(const __grid_constant__ Accumulation accumulation, const Grid grid,
               const Window window, const Cells<typename Accumulation::Cell> cells,
               const kernel::FaultSink faults) {
  using Cell = typename Accumulation::Cell;
  __shared__ HotGroups<Cell> hot;
  __shared__ unsigned hot_counts[HotGroups<Cell>::kSlots];
  const Place place = grid.place</*kOneColumn=*/true>();
  Cell* sums = cells.column(accumulation.segments(), place, window.first);
  const bool counts = cells.counts != nullptr && place.slice == 0;
  const auto commit = [&](int group, Cell sum, unsigned rows) {
    atomicAdd(sums + group, sum);
    if (counts) {
      atomicAdd(cells.counts + window.first + group, Word{rows});
    }
  };
  hot.clear();
  for (int slot = thread_in_block(); slot < HotGroups<Cell>::kSlots; slot += kThreads) {
    hot_counts[slot] = 0;
  }
  __syncthreads();
  fold_runs(accumulation, grid, place, window, faults, [&](int group, Cell sum, unsigned rows) {
    if (const int slot = hot.add(group, sum); slot < 0) {
      commit(group, sum, rows);
    } else if (counts) {
      atomicAdd(hot_counts + slot, rows);
    }
  });
  __syncthreads();
  hot.drain([&](int group, Cell sum, int slot) { commit(group, sum, hot_counts[slot]); });
}

// Where the sums of several columns go: a hub's to one of its copies.
template <class Cell>
struct Targets {
  Cells<Cell> cells;
  HubCopies<Cell> hub_sums;
  HubCopies<Word> hub_counts;

  template <class Accumulation>
  __device__ __forceinline__ void add(const Segments& segments, const Place& place, int64_t group,
                                      const typename Accumulation::Value& sum,
                                      unsigned rows) const {
    const auto hub_column = place.slice * cells.pitch + place.column;
    const int slot = hub_sums.slot_of(static_cast<int>(group));
    Accumulation::commit(
        slot < 0 ? cells.column(segments, place, group) : hub_sums.copy(slot) + hub_column, sum,
        false);
    if (cells.counts != nullptr && hub_column == 0) {
      atomicAdd(slot < 0 ? cells.counts + group : hub_counts.copy(slot), Word{rows});
    }
  }
};

// The same for the sums of several columns.
template <class Accumulation, bool kWaits>
__global__ void __launch_bounds__(kThreads, Accumulation::kBlocksPerSm)
    sum_columns(const __grid_constant__ Accumulation accumulation, const Grid grid,
                const Window window, const Targets<typename Accumulation::Cell> targets,
                const kernel::FaultSink faults) {
  const Place place = grid.place();
  fold_runs<kWaits>(accumulation, grid, place, window, faults,
                    [&](int group, const auto& sum, unsigned rows) {
                      targets.template add<Accumulation>(accumulation.segments(), place,
                                                         window.first + group, sum, rows);
                    });
}

constexpr int kThreadElements = 4;

// The same without folding. A block owns consecutive elements, heedless of where rows end.
template <class Accumulation>
__global__ void __launch_bounds__(kThreads)
    sum_elements(const __grid_constant__ Accumulation accumulation, const kernel::FastDivisor width,
                 const Targets<typename Accumulation::Cell> targets,
                 const kernel::FaultSink faults) {
  kernel::cuda::release_next_kernel();
  const Segments& segments = accumulation.segments();
  const int first = static_cast<int>(blockIdx.x) * kThreadElements * kThreads + thread_in_block();
  const int last = static_cast<int>(segments.rows) * width.value - 1;
  int64_t groups[kThreadElements];
  typename Accumulation::Row rows[kThreadElements];
  for_first<kThreadElements>(kThreadElements, [&](int i) {
    const int element = min(first + i * kThreads, last);
    groups[i] = segments.index[width.quotient(element)];
    rows[i] = accumulation.load(element, 1);
  });
  kernel::cuda::await_earlier_kernels();
  for_first<kThreadElements>(kThreadElements, [&](int i) {
    const int element = first + i * kThreads;
    const int row = width.quotient(element);
    if (element <= last && segments.check_group(row, groups[i], faults)) {
      Place place{};
      place.column = element - row * width.value;
      targets.template add<Accumulation>(
          segments, place, groups[i],
          accumulation.encode(rows[i], row, groups[i] * width.value + place.column), 1);
    }
  });
}

struct GroupOfRow {
  kernel::IndexView index;
  int64_t groups;

  __device__ int operator()(int64_t row) const {
    const int64_t group = index[row];
    return kernel::in_range(group, groups) ? static_cast<int>(group) : -1;
  }
};

inline Grid long_tiles(const Segments& segments) {
  return Grid::across(segments.width, {}).split(segments.rows, segments.slices, kRunBatch, 256);
}

// Whether a block meets each group often enough to keep them all in shared memory.
inline bool has_few_groups(const Segments& segments) {
  const Grid grid = long_tiles(segments);
  return segments.groups * grid.lanes <= kSharedCells && grid.tile_items() >= 2 * segments.groups;
}

// Calls visit(window) for each pass over the rows.
template <class Visit>
void for_each_window(const Segments& segments, int64_t group_bytes, const Grid& grid,
                     const Visit& visit) {
  const int64_t count = window_groups(segments, group_bytes, grid.lanes);
  for (int64_t first = 0; first < segments.groups; first += count) {
    visit(Window{first, static_cast<int>(std::min(count, segments.groups - first))});
  }
}

template <class Accumulation, class Cell>
void add_rows(const Accumulation& accumulation, const Grid& grid, const Targets<Cell>& targets,
              const kernel::CudaContext& context) {
  const Segments& segments = accumulation.segments();
  const int64_t group_bytes = targets.cells.pitch * sizeof(Cell);
  if constexpr (Accumulation::kColumns > 1) {
    if (dealing_pays(segments.rows, segments.groups, segments.width)) {
      sum_by_dealing(accumulation, targets, group_bytes, context);
      return;
    }
  }
  for_each_window(segments, group_bytes, grid, [&](const Window& window) {
    const bool is_part = window.count < segments.groups;
    if constexpr (Accumulation::kColumns == 1) {
      if (!is_part && sums_by_element(segments)) {
        launch_dependent(sum_elements<Accumulation>,
                         ceil_div<int64_t>(segments.row_offset(1, 0), kThreadElements * kThreads),
                         kThreads, context, accumulation, kernel::FastDivisor(segments.width),
                         targets, context.faults);
        return;
      }
    }
    launch_dependent(is_part ? sum_columns<Accumulation, (Accumulation::kColumns > 1)>
                             : sum_columns<Accumulation, false>,
                     grid.blocks(segments.slices), kThreads, context, accumulation, grid, window,
                     targets, context.faults);
  });
}

template <class Accumulation, class Cell>
void sum_with_hub_copies(const Accumulation& accumulation, const Grid& grid,
                         const Cells<Cell>& cells, const kernel::CudaContext& context) {
  const Segments& segments = accumulation.segments();
  const auto hub_sums = HubCopies<Cell>::for_rows(segments.rows, segments.groups,
                                                  segments.slices * cells.pitch, context);
  clear_and_find_hubs(cells.values, segments.slices * segments.groups * cells.pitch, hub_sums,
                      segments.rows, GroupOfRow{segments.index, segments.groups}, context);
  HubCopies<Word> hub_counts;
  if (hub_sums.hubs != nullptr && cells.counts != nullptr) {
    hub_counts = HubCopies<Word>::sharing(hub_sums, 1, context);
    clear(hub_counts.cells, hub_counts.size(), context);
  }
  add_rows(accumulation, grid, Targets<Cell>{cells, hub_sums, hub_counts}, context);
  add_hub_copies(hub_sums, cells.values, segments.slices, segments.groups, cells.pitch, context);
  add_hub_copies(hub_counts, cells.counts, 1, segments.groups, 1, context);
}

template <class Accumulation, class Cell>
void accumulate_scalars(const Accumulation& accumulation, const Grid& grid,
                        const Cells<Cell>& cells, const kernel::CudaContext& context) {
  const Segments& segments = accumulation.segments();
  const auto start = [&](auto* entry, const Grid& tiles, const Window& window) {
    launch_dependent(entry, tiles.blocks(segments.slices), kThreads, context, accumulation, tiles,
                     window, cells, context.faults);
  };
  const auto start_in_windows = [&](auto* entry) {
    for_each_window(segments, cells.pitch * sizeof(Cell), grid,
                    [&](const Window& window) { start(entry, grid, window); });
  };
  const bool is_few = has_few_groups(segments);
  if constexpr (Accumulation::kIsSum) {
    if (!is_few && segments.width > 1) {
      sum_with_hub_copies(accumulation, grid, cells, context);
      return;
    }
  }
  clear(cells.values, segments.group_offset(segments.slices, 0), context);
  if (is_few) {
    start(accumulate<Accumulation, true>, long_tiles(segments),
          {0, static_cast<int>(segments.groups)});
  } else if constexpr (Accumulation::kIsSum) {
    start_in_windows(sum_column<Accumulation>);
  } else {
    // These read before they write, so a hub holds them up only if its values keep improving.
    start_in_windows(accumulate<Accumulation, false>);
  }
}

// Returns the filled cells, which are `values` if those are given. There must be some.
template <class Accumulation, class Cell = typename Accumulation::Cell>
Cells<Cell> accumulate_by_index(const Accumulation& accumulation,
                                const kernel::CudaContext& context, bool counts = false,
                                void* values = nullptr) {
  constexpr int kColumns = Accumulation::kColumns;
  const Segments& segments = accumulation.segments();
  Cells<Cell> cells{static_cast<Cell*>(values),
                    ceil_div<int64_t>(segments.width, kColumns) * kColumns, nullptr};
  if (values == nullptr) {
    cells.values = context.scratch->take<Cell>(segments.slices * segments.groups * cells.pitch);
  }
  if constexpr (std::is_same_v<Cell, float> && kColumns == 1) {
    if (sums_in_buckets(segments, sizeof(typename Accumulation::Row), counts)) {
      clear(cells.values, segments.group_offset(segments.slices, 0), context);
      sum_in_buckets(accumulation, cells.values, context);
      return cells;
    }
  }
  if (counts) {
    cells.counts = context.scratch->take<Word>(segments.groups);
    clear(cells.counts, segments.groups, context);
  }
  const Grid grid = Grid::across(cells.pitch, {kColumns, 1})
                        .split(segments.rows, segments.slices, kRunBatch, 4 * kRunBatch, kRunBatch);
  if constexpr (kColumns > 1) {
    sum_with_hub_copies(accumulation, grid, cells, context);
  } else {
    accumulate_scalars(accumulation, grid, cells, context);
  }
  return cells;
}

}  // namespace offgrid::segment::cuda
