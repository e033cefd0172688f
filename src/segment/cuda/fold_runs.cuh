// Walks rows by an unsorted index, for the kernels that reduce with atomics.
#pragma once

#include <cstdint>

#include "segment/cuda/tiles.cuh"

namespace offgrid::segment::cuda {

constexpr int kRunBatch = 4;

// A block owns consecutive rows, and its teams take turns at a batch of them. A thread folds its
// rows for as long as they stay in one group, which spares sorted input most atomics, and then
// calls commit(group, cell, rows).
template <class Accumulation, class Commit>
__device__ __forceinline__ void fold_runs(const Accumulation& accumulation, const Grid& grid,
                                          const Place& place, const kernel::FaultSink& faults,
                                          const Commit& commit) {
  const Segments& segments = accumulation.reducer.params.segments;
  const auto input = accumulation.reducer.input();
  int64_t run_group = -1;
  typename Accumulation::Cell run_cell = 0;
  unsigned run_rows = 0;

  const int64_t begin = place.tile * grid.tile_items();
  const int64_t end = place.active ? min(begin + grid.tile_items(), segments.rows) : 0;
  for (int64_t first = begin + place.team * kRunBatch; first < end;
       first += kRunBatch * grid.teams) {
    int64_t groups[kRunBatch];
    typename decltype(input)::Row rows[kRunBatch];
    const auto count = static_cast<int>(end - first);
    for_first<kRunBatch>(count, [&](int i) {
      groups[i] = kernel::cuda::read_once(segments.index, first + i);
      rows[i] = input.load(segments.row_offset(place.slice, first + i) + place.column);
    });
    for_first<kRunBatch>(count, [&](int i) {
      if (!segments.check_group(first + i, groups[i], faults)) {
        return;
      }
      if (groups[i] != run_group && run_rows > 0) {
        commit(run_group, run_cell, run_rows);
        run_cell = 0;
        run_rows = 0;
      }
      run_group = groups[i];
      run_cell = Accumulation::fold(run_cell, accumulation.encode(rows[i], first + i));
      ++run_rows;
    });
  }
  if (run_rows > 0) {
    commit(run_group, run_cell, run_rows);
  }
}

}  // namespace offgrid::segment::cuda
