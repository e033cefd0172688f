// Reduction over an unsorted index with atomics, for rows too narrow or too few to pay for a sort.
#include <cstdint>
#include <type_traits>

#include "core/kernel/ordered_key.h"
#include "segment/cuda/bucketed_sum.cuh"
#include "segment/cuda/hot_groups.cuh"
#include "segment/cuda/hub_copies.cuh"
#include "segment/cuda/reduce.h"
#include "segment/reducers.h"

namespace offgrid::segment {
namespace cuda {
namespace {

using One = Unrolled<1>;
using Word = unsigned long long;  // NOLINT(google-runtime-int): the type that CUDA's atomics take

// An accumulation keeps a Cell for each result. A Cell of zero bits is empty.
template <class T>
struct AtomicSum {
  using Reducer = Sum<T, One>;
  using Cell = std::conditional_t<std::is_integral_v<T>, Word, kernel::Accumulator<T>>;
  static constexpr bool kIsSum = true;

  Reducer reducer;

  [[nodiscard]] __device__ Cell encode(typename Reducer::Input::Row row,
                                       int64_t /*position*/) const {
    return Reducer::Values::widen(row).lane[0];
  }
  static __device__ Cell fold(Cell a, Cell b) { return a + b; }
  static __device__ void commit(Cell* cell, Cell value, bool /*shared*/) { atomicAdd(cell, value); }
  [[nodiscard]] __device__ typename Reducer::State decode(Cell cell, int64_t /*origin*/) const {
    return Reducer::Values::splat(cell);
  }
};

// The value's rank above the position's, so that one atomicMax is exact and repeatable.
template <class T, bool kLastTie>
struct AtomicExtreme {
  using Reducer = Extreme<T, One, kLastTie>;
  using Cell = Word;
  static constexpr bool kIsSum = false;

  Reducer reducer;

  [[nodiscard]] __device__ Cell encode(typename Reducer::Input::Row row, int64_t position) const {
    const auto value = reducer.mirror(Reducer::Values::widen(row)).lane[0];
    const auto low = static_cast<uint32_t>(position);
    return static_cast<Cell>(rank(value)) << 32U | (kLastTie ? low + 1 : ~low);
  }
  static __device__ Cell fold(Cell a, Cell b) { return max(a, b); }
  // Few members are a new best, and a read is cheaper than an atomic. A stale one is only too low.
  static __device__ void commit(Cell* cell, Cell value, bool shared) {
    if (shared || __ldcg(cell) < value) {
      atomicMax(cell, value);
    }
  }
  [[nodiscard]] __device__ typename Reducer::State decode(Cell cell, int64_t origin) const {
    auto state = Reducer::identity();
    if (cell != 0) {
      const auto low = static_cast<uint32_t>(cell);
      const uint32_t position = kLastTie ? low - 1 : ~low;
      const int64_t offset = origin + position * reducer.params.segments.width;
      reducer.add(state, reducer.input().load(offset), position);
    }
    return state;
  }

 private:
  // -0 ties with 0.
  template <class A>
  static __device__ uint32_t rank(A value) {
    return kernel::ordered_key(value == 0 ? A{0} : value);
  }
};

template <class Cell>
struct Cells {
  Cell* values;  // [slices, groups, width]
  Word* counts;  // [groups], or null
};

constexpr int kSharedCells = 2048;

// With kShared, a block collects in shared memory first, so that few groups do not make every block
// queue at the same addresses.
template <class Accumulation, bool kShared>
__global__ void __launch_bounds__(kThreads)
    accumulate(const __grid_constant__ Accumulation accumulation, const Grid grid,
               const Cells<typename Accumulation::Cell> cells, const kernel::FaultSink faults) {
  using Cell = typename Accumulation::Cell;
  const Segments& segments = accumulation.reducer.params.segments;
  const Place place = grid.place();
  Cell* column_cells = cells.values + segments.group_offset(place.slice, 0) + place.column;
  const bool counts = cells.counts != nullptr && place.slice == 0 && place.column == 0;
  const auto commit = [&](int64_t group, Cell cell, unsigned rows) {
    Accumulation::commit(column_cells + group * segments.width, cell, false);
    if (counts) {
      atomicAdd(cells.counts + group, Word{rows});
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
    fold_runs(accumulation, grid, place, faults, [&](int64_t group, Cell cell, unsigned rows) {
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
    fold_runs(accumulation, grid, place, faults, commit);
  }
}

// The same for the sum of one column, which passes through the block's hot groups.
template <class Accumulation>
__global__ void __launch_bounds__(kThreads)
    sum_column(const __grid_constant__ Accumulation accumulation, const Grid grid,
               const Cells<typename Accumulation::Cell> cells, const kernel::FaultSink faults) {
  using Cell = typename Accumulation::Cell;
  __shared__ HotGroups<Cell> hot;
  __shared__ unsigned hot_counts[HotGroups<Cell>::kSlots];
  const Place place = grid.place</*kOneColumn=*/true>();
  Cell* sums = cells.values + accumulation.reducer.params.segments.group_offset(place.slice, 0);
  const bool counts = cells.counts != nullptr && place.slice == 0;
  const auto commit = [&](int64_t group, Cell sum, unsigned rows) {
    atomicAdd(sums + group, sum);
    if (counts) {
      atomicAdd(cells.counts + group, Word{rows});
    }
  };
  hot.clear();
  for (int slot = thread_in_block(); slot < HotGroups<Cell>::kSlots; slot += kThreads) {
    hot_counts[slot] = 0;
  }
  __syncthreads();
  fold_runs(accumulation, grid, place, faults, [&](int64_t group, Cell sum, unsigned rows) {
    if (const int slot = hot.add(static_cast<int>(group), sum); slot < 0) {
      commit(group, sum, rows);
    } else if (counts) {
      atomicAdd(hot_counts + slot, rows);
    }
  });
  __syncthreads();
  hot.drain([&](int group, Cell sum, int slot) { commit(group, sum, hot_counts[slot]); });
}

// The same for the sums of several columns, where a hub's go to one of its copies.
template <class Accumulation>
__global__ void __launch_bounds__(kThreads)
    sum_columns(const __grid_constant__ Accumulation accumulation, const Grid grid,
                const Cells<typename Accumulation::Cell> cells,
                const HubCopies<typename Accumulation::Cell> hub_sums,
                const HubCopies<Word> hub_counts, const kernel::FaultSink faults) {
  using Cell = typename Accumulation::Cell;
  const Segments& segments = accumulation.reducer.params.segments;
  const Place place = grid.place();
  Cell* sums = cells.values + segments.group_offset(place.slice, 0) + place.column;
  const auto hub_column = static_cast<int>(place.slice * segments.width + place.column);
  const bool counts = cells.counts != nullptr && hub_column == 0;
  fold_runs(accumulation, grid, place, faults, [&](int64_t group, Cell sum, unsigned rows) {
    const int slot = hub_sums.slot_of(static_cast<int>(group));
    atomicAdd(slot < 0 ? sums + group * segments.width : hub_sums.copy(slot) + hub_column, sum);
    if (counts) {
      atomicAdd(slot < 0 ? cells.counts + group : hub_counts.copy(slot), Word{rows});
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

template <class Accumulation, class Cell>
void sum_with_hub_copies(const Accumulation& accumulation, const Grid& grid,
                         const Cells<Cell>& cells, const HubCopies<Cell>& hub_sums,
                         const kernel::CudaContext& context) {
  const Segments& segments = accumulation.reducer.params.segments;
  HubCopies<Word> hub_counts;
  if (cells.counts != nullptr) {
    hub_counts = HubCopies<Word>::sharing(hub_sums, 1, context);
    kernel::cuda::fill_zero(hub_counts.cells, hub_counts.size(), context);
  }
  kernel::cuda::launch(sum_columns<Accumulation>, grid.blocks(segments.slices), kThreads, context,
                       accumulation, grid, cells, hub_sums, hub_counts, context.faults);
  add_hub_copies(hub_sums, cells.values, segments.slices, segments.groups, segments.width, context);
  add_hub_copies(hub_counts, cells.counts, 1, segments.groups, 1, context);
}

// A thread owns one result.
template <class Accumulation>
__global__ void __launch_bounds__(kThreads)
    finish_cells(const __grid_constant__ Accumulation accumulation, const Grid grid,
                 const Cells<typename Accumulation::Cell> cells) {
  const Segments& segments = accumulation.reducer.params.segments;
  const Place place = grid.place();
  const int64_t group = place.tile * grid.teams + place.team;
  if (place.active && group < segments.groups) {
    const int64_t offset = segments.group_offset(place.slice, group) + place.column;
    const int64_t count = cells.counts != nullptr ? static_cast<int64_t>(cells.counts[group]) : 1;
    const int64_t origin = segments.row_offset(place.slice, 0) + place.column;
    accumulation.reducer.finish(accumulation.decode(cells.values[offset], origin),
                                {group, offset, count});
  }
}

template <class Accumulation, class Cell>
bool went_by_buckets(const Accumulation& accumulation, const Cells<Cell>& cells,
                     const kernel::CudaContext& context) {
  if constexpr (std::is_same_v<Cell, float>) {
    return cells.counts == nullptr && sum_in_buckets(accumulation, cells.values, context);
  } else {
    return false;
  }
}

// Min and max read before they write, so a hub holds them up only if its values keep improving.
template <class Accumulation>
auto kernel_for_many_groups(const Segments& segments) {
  if constexpr (Accumulation::kIsSum) {
    if (segments.width == 1 && segments.groups <= INT32_MAX) {
      return sum_column<Accumulation>;
    }
  }
  return accumulate<Accumulation, false>;
}

// `in_place`: the cells are the results already.
template <class Accumulation>
void reduce_by_index(const ReduceParams& params, bool in_place,
                     const kernel::CudaContext& context) {
  using Cell = typename Accumulation::Cell;
  using kernel::cuda::launch;
  const Accumulation accumulation{{params}};
  const Segments& segments = params.segments;
  const int64_t results = segments.group_offset(segments.slices, 0);

  const Grid across = Grid::across(segments.width, {});
  const Grid long_tiles = across.split(segments.rows, segments.slices, kRunBatch, 256);
  const bool has_few_groups = segments.groups * across.lanes <= kSharedCells &&
                              long_tiles.tile_items() >= 2 * segments.groups;
  const auto hub_sums = Accumulation::kIsSum && segments.width > 1 && !has_few_groups
                            ? HubCopies<Cell>::for_rows(segments.rows, segments.groups,
                                                        segments.slices * segments.width, context)
                            : HubCopies<Cell>{};

  Cells<Cell> cells{
      in_place ? static_cast<Cell*>(params.out) : context.scratch->take<Cell>(results), nullptr};
  clear_and_find_hubs(cells.values, results, hub_sums, segments.rows,
                      GroupOfRow{segments.index, segments.groups}, context);
  if (accumulation.reducer.needs_count()) {
    cells.counts = context.scratch->take<Word>(segments.groups);
    kernel::cuda::fill_zero(cells.counts, segments.groups, context);
  }

  const Grid short_tiles = across.split(segments.rows, segments.slices, kRunBatch, 4 * kRunBatch);
  if (has_few_groups) {
    launch(accumulate<Accumulation, true>, long_tiles.blocks(segments.slices), kThreads, context,
           accumulation, long_tiles, cells, context.faults);
  } else if (hub_sums.hubs != nullptr) {
    if constexpr (Accumulation::kIsSum) {
      sum_with_hub_copies(accumulation, short_tiles, cells, hub_sums, context);
    }
  } else if (!went_by_buckets(accumulation, cells, context)) {
    launch(kernel_for_many_groups<Accumulation>(segments), short_tiles.blocks(segments.slices),
           kThreads, context, accumulation, short_tiles, cells, context.faults);
  }
  if (!in_place) {
    const Grid grid = across.split(segments.groups, 1, 1, 1);
    launch(finish_cells<Accumulation>, grid.blocks(segments.slices), kThreads, context,
           accumulation, grid, cells);
  }
}

template <class T>
void reduce_by_index(const ReduceParams& params, const kernel::CudaContext& context) {
  if (params.arg == nullptr) {
    const bool in_place = sizeof(T) == sizeof(typename AtomicSum<T>::Cell) &&
                          params.start == nullptr && !Sum<T, One>{params}.needs_count();
    reduce_by_index<AtomicSum<T>>(params, in_place, context);
  } else if constexpr (sizeof(T) <= 4) {
    params.last_tie ? reduce_by_index<AtomicExtreme<T, true>>(params, false, context)
                    : reduce_by_index<AtomicExtreme<T, false>>(params, false, context);
  }
}

}  // namespace
}  // namespace cuda

void run(const ReduceParams& params, const kernel::CudaContext& context) {
  if (!params.segments.indptr) {
    kernel::visit_arithmetic(params.dtype, [&](auto element) {
      cuda::reduce_by_index<decltype(element)>(params, context);
    });
  } else if (params.arg != nullptr) {
    cuda::extreme_sorted(params, context);
  } else {
    cuda::sum_sorted(params, context);
  }
}

}  // namespace offgrid::segment
