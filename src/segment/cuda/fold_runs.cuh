// Walks rows by an unsorted index, for the kernels that reduce with atomics.
//
// An accumulation says what they add up. It keeps a Cell for each result, which is empty if all its
// bits are zero, and a thread handles kColumns neighbouring cells as one Value:
//   const Segments& segments()
//   Row load(int64_t offset, int columns)                 fewer than kColumns at a row's end
//   Value encode(Row, int64_t position, int64_t result)   `result` is the offset of the row's group
//   Value fold(Value, Value)
//   void commit(Cell*, Value, bool is_shared)             the same, atomically
//   kIsSum                                                whether fold adds, as it must for several
//                                                         columns
//   kBlocksPerSm                                          that its registers leave room for
#pragma once

#include <cstdint>

#include "segment/cuda/tiles.cuh"

namespace offgrid::segment::cuda {

constexpr int kRunBatch = 4;

// The groups [first, first + count) that one pass over the rows takes. Within it, a group's number
// fits in 32 bits.
struct Window {
  int64_t first;
  int count;
};

// A block owns consecutive rows, and its teams take turns at a batch of them. A thread folds its
// rows for as long as they stay in one group, which spares sorted input most atomics, and then
// calls commit(group, value, rows) with the group's number in the window.
// With kWaits it loads only the window's rows, which pays if that saves whole sectors. It starts
// loading while the cells are still being cleared.
template <bool kWaits = false, class Accumulation, class Commit>
__device__ __forceinline__ void fold_runs(const Accumulation& accumulation, const Grid& grid,
                                          const Place& place, const Window& window,
                                          const kernel::FaultSink& faults, const Commit& commit) {
  using Value = typename Accumulation::Value;
  const Segments& segments = accumulation.segments();
  kernel::cuda::release_next_kernel();
  int run_group = -1;
  Value run_value{};
  unsigned run_rows = 0;
  int first_bad = INT32_MAX;  // a batch to report afterwards, when registers are free

  const auto width = static_cast<uint32_t>(segments.width);
  const auto apart = [&](uint32_t rows) { return static_cast<int64_t>(uint64_t{rows} * width); };
  const int64_t result = segments.group_offset(place.slice, window.first) + place.column;
  const int64_t begin = place.tile * grid.tile_items();
  const int64_t origin = segments.row_offset(place.slice, begin) + place.column;
  const int end =
      place.active ? static_cast<int>(min<int64_t>(grid.tile_items(), segments.rows - begin)) : 0;
  const auto columns =
      static_cast<int>(min<int64_t>(segments.width - place.column, Accumulation::kColumns));
#pragma unroll 1
  for (int first = place.team * kRunBatch; first < end; first += kRunBatch * grid.teams) {
    // Rows past the end read the last again, which is cheaper than to skip them.
    const auto row = [&](int i) { return min(first + i, end - 1); };
    int64_t keys[kRunBatch];
    typename Accumulation::Row rows[kRunBatch]{};
    for_first<kRunBatch>(kRunBatch, [&](int i) {
      keys[i] = kernel::cuda::read_once(segments.index, begin + row(i));
    });
    const auto load = [&](int i) { rows[i] = accumulation.load(origin + apart(row(i)), columns); };
    if constexpr (!kWaits) {
      for_first<kRunBatch>(kRunBatch, load);
    }
    int groups[kRunBatch];
    bool are_valid = true;
    for_first<kRunBatch>(kRunBatch, [&](int i) {
      are_valid = are_valid && kernel::in_range(keys[i], segments.groups);
      const uint64_t group = static_cast<uint64_t>(keys[i]) - window.first;
      groups[i] = first + i < end && group < static_cast<uint64_t>(window.count)
                      ? static_cast<int>(group)
                      : -1;
    });
    const auto for_held = [&](const auto& visit) {
      for_first<kRunBatch>(kRunBatch, [&](int i) {
        if (groups[i] >= 0) {
          visit(i);
        }
      });
    };
    if constexpr (kWaits) {
      for_held(load);
    }
    kernel::cuda::await_earlier_kernels();
    Value values[kRunBatch]{};
    for_held([&](int i) {
      values[i] = accumulation.encode(rows[i], begin + first + i, result + apart(groups[i]));
    });
    for_held([&](int i) {
      if (groups[i] == run_group) {
        run_value = Accumulation::fold(run_value, values[i]);
        ++run_rows;
        return;
      }
      if (run_group >= 0) {
        commit(run_group, run_value, run_rows);
      }
      run_group = groups[i];
      run_value = values[i];
      run_rows = 1;
    });
    first_bad = are_valid ? first_bad : min(first_bad, first);
  }
  kernel::cuda::await_earlier_kernels();
  if (run_group >= 0) {
    commit(run_group, run_value, run_rows);
  }
#pragma unroll 1
  for (int row = first_bad;
       row < end && segments.check_group(begin + row, segments.index[begin + row], faults); ++row) {
  }
}

}  // namespace offgrid::segment::cuda
