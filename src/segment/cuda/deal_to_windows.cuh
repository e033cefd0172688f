// Sums of narrow unsorted rows into more groups than the L2 cache holds. An atomic that misses the
// cache costs several times what it does to stream its row, and so does a read in sorted order. So
// one kernel copies each tile of rows, ordered by window of groups, and a second adds them up one
// window after another.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "core/kernel/fast_divisor.h"
#include "segment/cuda/choices.h"
#include "segment/cuda/tiles.cuh"
#include "segment/dealing.h"

namespace offgrid::segment::cuda {

template <class Row>
struct DealtRows {
  static constexpr int kThreadRows = 8;
  static constexpr int kTileRows = kThreads * kThreadRows;
  static constexpr int kBatch = 4;  // the packs that a thread has in flight
  using Pack = std::conditional_t<sizeof(Row) == sizeof(uint2), uint2, uint4>;

  kernel::FastDivisor window_groups;
  kernel::FastDivisor row_packs;  // 1 or 2
  int64_t slice;
  int64_t first_row;
  int tiles;
  uint16_t* ends;  // [tiles, kMostDealtWindows]: of each window's rows in the tile
  int* groups;     // [tiles, kTileRows]
  Pack* packs;     // [tiles, kTileRows, row_packs]
};

// A counting sort. A block owns a tile. A thread finds the places of eight rows, and then copies
// single packs.
template <class Accumulation, class Dealt>
__global__ void __launch_bounds__(kThreads)
    deal_to_windows(const __grid_constant__ Accumulation accumulation, const Dealt dealt,
                    const kernel::FaultSink faults) {
  static_assert(kMostDealtWindows == kernel::cuda::kWarpSize);
  constexpr int kRows = Dealt::kThreadRows;
  constexpr int kColumns = Accumulation::kColumns;
  __shared__ int starts[kMostDealtWindows];
  __shared__ int16_t places[Dealt::kTileRows];  // -1 for a row of no group
  kernel::cuda::take_turn();
  const Segments& segments = accumulation.segments();
  const int thread = thread_in_block();
  const int first_place = static_cast<int>(blockIdx.x) * Dealt::kTileRows;
  const int64_t begin = dealt.first_row + first_place;
  const auto rows = static_cast<int>(min<int64_t>(segments.rows - begin, Dealt::kTileRows));
  const auto row = [&](int i) { return thread + i * kThreads; };
  const auto each_row = [](const auto& visit) { for_first<kRows>(kRows, visit); };

  int64_t given[kRows];
  each_row([&](int i) {
    given[i] = kernel::cuda::read_once(segments.index, begin + min(row(i), rows - 1));
  });
  if (thread < kMostDealtWindows) {
    starts[thread] = 0;
  }
  __syncthreads();
  int groups[kRows];
  int ranks[kRows];
  bool has_strays = false;
  each_row([&](int i) {
    const bool is_valid = kernel::in_range(given[i], segments.groups);
    has_strays = has_strays || !is_valid;
    groups[i] = is_valid && row(i) < rows ? static_cast<int>(given[i]) : -1;
    ranks[i] = groups[i] >= 0 ? atomicAdd(starts + dealt.window_groups.quotient(groups[i]), 1) : 0;
  });
  __syncthreads();
  if (thread < kMostDealtWindows) {
    const int end = kernel::cuda::warp_prefix_sum(starts[thread]);
    dealt.ends[blockIdx.x * kMostDealtWindows + thread] = static_cast<uint16_t>(end);
    starts[thread] = end - starts[thread];
  }
  __syncthreads();
  each_row([&](int i) {
    int place = -1;
    if (groups[i] >= 0) {
      place = starts[dealt.window_groups.quotient(groups[i])] + ranks[i];
      dealt.groups[first_place + place] = groups[i];
    }
    places[row(i)] = static_cast<int16_t>(place);
  });
  __syncthreads();

  const int64_t origin = segments.row_offset(dealt.slice, begin);
  const auto width = static_cast<int>(segments.width);
  const int count = rows * dealt.row_packs.value;
#pragma unroll 1
  for (int first = thread; first < count; first += Dealt::kBatch * kThreads) {
    typename Accumulation::Row batch[Dealt::kBatch];
    for_first<Dealt::kBatch>(Dealt::kBatch, [&](int i) {
      const int pack = min(first + i * kThreads, count - 1);
      const int column = dealt.row_packs.remainder(pack) * kColumns;
      batch[i] = accumulation.load(origin + (dealt.row_packs.quotient(pack) * width + column),
                                   width - column);
    });
    for_first<Dealt::kBatch>(ceil_div(count - first, kThreads), [&](int i) {
      const int pack = first + i * kThreads;
      if (const int place = places[dealt.row_packs.quotient(pack)]; place >= 0) {
        dealt.packs[(first_place + place) * dealt.row_packs.value +
                    dealt.row_packs.remainder(pack)] =
            kernel::cuda::bit_cast<typename Dealt::Pack>(batch[i]);
      }
    });
  }
#pragma unroll 1
  for (int i = thread;
       has_strays && i < rows && segments.check_group(begin + i, segments.index[begin + i], faults);
       i += kThreads) {
  }
}

// A warp owns one window's rows of one tile, and a thread one pack of some of them, which it folds
// while they stay in one group. Blocks start in order, so those that run together share a window.
template <class Accumulation, class Dealt, class Targets>
__global__ void __launch_bounds__(kThreads)
    sum_dealt_rows(const __grid_constant__ Accumulation accumulation, const Dealt dealt,
                   const Targets targets) {
  using kernel::cuda::kWarpSize;
  kernel::cuda::take_turn();
  const auto warp = static_cast<int>(kernel::cuda::thread_in_grid() / kWarpSize);
  const int window = warp / dealt.tiles;
  const int tile = warp % dealt.tiles;
  if (window >= kMostDealtWindows) {
    return;
  }
  const uint16_t* end_of = dealt.ends + (tile * kMostDealtWindows + window);
  const auto pack_at = [&](int row) {
    return (tile * Dealt::kTileRows + row) * dealt.row_packs.value;
  };
  const int end = pack_at(*end_of);
  Place place{};
  place.slice = dealt.slice;
  place.column =
      int64_t{dealt.row_packs.remainder(kernel::cuda::lane_id())} * Accumulation::kColumns;
  int run_group = -1;
  unsigned run_rows = 0;
  typename Accumulation::Value run_value{};
  const auto commit = [&] {
    if (run_group >= 0) {
      targets.template add<Accumulation>(accumulation.segments(), place, run_group, run_value,
                                         run_rows);
    }
  };
#pragma unroll 1
  for (int first = pack_at(window > 0 ? end_of[-1] : 0) + kernel::cuda::lane_id(); first < end;
       first += Dealt::kBatch * kWarpSize) {
    int groups[Dealt::kBatch];
    typename Dealt::Pack batch[Dealt::kBatch];
    for_first<Dealt::kBatch>(Dealt::kBatch, [&](int i) {
      const int pack = min(first + i * kWarpSize, end - 1);
      groups[i] = __ldcs(dealt.groups + dealt.row_packs.quotient(pack));
      batch[i] = __ldcs(dealt.packs + pack);
    });
    for_first<Dealt::kBatch>(ceil_div(end - first, kWarpSize), [&](int i) {
      const auto value =
          Accumulation::encode(kernel::cuda::bit_cast<typename Accumulation::Row>(batch[i]), 0, 0);
      if (groups[i] == run_group) {
        run_value = Accumulation::fold(run_value, value);
        ++run_rows;
        return;
      }
      commit();
      run_group = groups[i];
      run_value = value;
      run_rows = 1;
    });
  }
  commit();
}

// Adds to `targets`, if dealing_pays allows it. The accumulation's encode must need only the row.
template <class Accumulation, class Targets>
void sum_by_dealing(const Accumulation& accumulation, const Targets& targets, int64_t group_bytes,
                    const kernel::CudaContext& context) {
  using Dealt = DealtRows<typename Accumulation::Row>;
  const Segments& segments = accumulation.segments();
  const auto row_packs = ceil_div<int64_t>(segments.width, Accumulation::kColumns);
  const int64_t windows = dealt_windows(segments, group_bytes);
  const auto tiles = ceil_div<int64_t>(segments.rows, Dealt::kTileRows);
  const int64_t step = ceil_div(tiles, ceil_div(segments.rows * row_packs, kMostDealtPacks));
  Dealt dealt{};
  dealt.window_groups = kernel::FastDivisor(ceil_div(segments.groups, windows));
  dealt.row_packs = kernel::FastDivisor(row_packs);
  dealt.ends = context.scratch->take<uint16_t>(step * kMostDealtWindows);
  dealt.groups = context.scratch->take<int>(step * Dealt::kTileRows);
  dealt.packs = context.scratch->take<typename Dealt::Pack>(step * Dealt::kTileRows * row_packs);
  for (dealt.slice = 0; dealt.slice < segments.slices; ++dealt.slice) {
    for (int64_t first = 0; first < tiles; first += step) {
      dealt.first_row = first * Dealt::kTileRows;
      dealt.tiles = static_cast<int>(std::min(step, tiles - first));
      launch_dependent(deal_to_windows<Accumulation, Dealt>, dealt.tiles, kThreads, context,
                       accumulation, dealt, context.faults);
      launch_dependent(sum_dealt_rows<Accumulation, Dealt, Targets>,
                       ceil_div<int64_t>(windows * dealt.tiles, kThreads / kernel::cuda::kWarpSize),
                       kThreads, context, accumulation, dealt, targets);
    }
  }
}

}  // namespace offgrid::segment::cuda
