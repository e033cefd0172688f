// Reduction over an unsorted index with atomics, where a sort would not pay.
#include <cstdint>
#include <type_traits>

#include "core/kernel/cuda/add_to.cuh"
#include "segment/cuda/accumulate.cuh"
#include "segment/cuda/reduce.h"
#include "segment/reducers.h"

namespace offgrid::segment {
namespace cuda {
namespace {

using One = Unrolled<1>;

template <class T>
using SumCell = std::conditional_t<std::is_integral_v<T>, Word, kernel::Accumulator<T>>;

template <class T>
struct AtomicSum : RowsOf<Sum<T, One>>, Adds<SumCell<T>> {
  using Values = typename Sum<T, One>::Values;

  [[nodiscard]] __device__ SumCell<T> encode(One::Raw<T> row, int64_t /*position*/,
                                             int64_t /*result*/) const {
    return Values::widen(row).lane[0];
  }
  [[nodiscard]] __device__ typename Values::Pack decode(SumCell<T> cell, int64_t /*origin*/) const {
    return Values::splat(cell);
  }
};

// Hopper adds four floats with one instruction. If kRagged, rows are read an element at a time, and
// zeros fill their last pack.
template <class T, bool kRagged>
struct PackedSum {
  static constexpr int kColumns = 4;
  static constexpr int kBlocksPerSm = kRagged ? 3 : 4;
  using Cell = float;
  using Value = kernel::cuda::Lanes<float, kColumns>;
  using W = std::conditional_t<kRagged, Unaligned, Unrolled<kColumns>>;
  using Row = typename W::template Raw<T>;

  ReduceParams params;

  [[nodiscard]] OFFGRID_SHARED_FN const Segments& segments() const { return params.segments; }
  // Rows are read once, and should not push the sums out of the cache.
  [[nodiscard]] __device__ Row load(int64_t offset, [[maybe_unused]] int columns) const {
    const T* source = static_cast<const T*>(params.src) + offset;
    if constexpr (kRagged) {
      const auto* elements = reinterpret_cast<const kernel::Bits<sizeof(T)>*>(source);
      return Row::generate(
          [&](int i) -> uint32_t { return i < columns ? __ldcs(elements + i) : 0; });
    } else {
      return {{__ldcs(reinterpret_cast<const typename Row::Word*>(source))}};
    }
  }
  static __device__ Value encode(const Row& row, int64_t /*position*/, int64_t /*result*/) {
    return W::template widen<float, T>(row);
  }
  static __device__ Value fold(const Value& a, const Value& b) { return a + b; }
  static __device__ void commit(float* cells, const Value& value, bool /*is_shared*/) {
    kernel::cuda::add_to(cells, value);
  }
};

// -0 ties with 0.
template <class Reducer>
__device__ auto rank_of(const Reducer& reducer, typename Reducer::Input::Row row) {
  const auto value = reducer.mirror(Reducer::Values::widen(row)).lane[0];
  return kernel::ordered_key(value == 0 ? decltype(value){0} : value);
}

template <class T>
struct HighestRank : RowsOf<FirstExtreme<T, One>>, KeepsHighest<Word> {
  [[nodiscard]] __device__ Word encode(One::Raw<T> row, int64_t /*position*/,
                                       int64_t /*result*/) const {
    return rank_of(this->reducer, row);
  }
};

// The value's rank above the position's, so that one atomicMax is exact and repeatable. A 64-bit
// value leaves no room for that, so its rank only says whether it equals the highest.
template <class T, bool kLastTie>
struct AtomicExtreme : RowsOf<Extreme<T, One, kLastTie>>, KeepsHighest<Word> {
  using Reducer = Extreme<T, One, kLastTie>;

  const Word* highest;  // of each result, for 64-bit values

  [[nodiscard]] __device__ Word encode(One::Raw<T> row, int64_t position,
                                       [[maybe_unused]] int64_t result) const {
    const auto low = static_cast<uint32_t>(position);
    const Word place = kLastTie ? low + 1 : ~low;
    const Word rank = rank_of(this->reducer, row);
    if constexpr (sizeof(T) == sizeof(Word)) {
      return rank == __ldg(highest + result) ? place : 0;
    } else {
      return rank << 32U | place;
    }
  }
  [[nodiscard]] __device__ typename Reducer::State decode(Word cell, int64_t origin) const {
    auto state = Reducer::identity();
    const auto low = static_cast<uint32_t>(cell);
    const uint32_t position = kLastTie ? low - 1 : ~low;
    typename RowsOf<Reducer>::Row row{};
    if (cell != 0) {
      row = this->load(origin + position * this->segments().width, 1);
    }
    this->reducer.add(state, row, position);
    return cell != 0 ? state : Reducer::identity();
  }
};

constexpr int kFinishBatch = 4;

// A thread owns one column of a few groups. Their results may replace the cells.
template <class Accumulation>
__global__ void __launch_bounds__(kThreads)
    finish_cells(const __grid_constant__ Accumulation accumulation, const Grid grid,
                 const Cells<typename Accumulation::Cell> cells, const kernel::FaultSink faults) {
  const Segments& segments = accumulation.segments();
  const Place place = grid.place();
  kernel::cuda::take_turn();
  if (!place.active) {
    return;
  }
  const int64_t first = place.tile * grid.tile_items() + place.team;
  const auto group = [&](int i) { return min(first + i * grid.teams, segments.groups - 1); };
  const auto each = [](const auto& visit) { for_first<kFinishBatch>(kFinishBatch, visit); };
  typename Accumulation::Cell own[kFinishBatch];
  int64_t counts[kFinishBatch];
  each([&](int i) {
    own[i] = *cells.column(segments, place, group(i));
    counts[i] = 1;
  });
  if (cells.counts != nullptr) {
    each([&](int i) { counts[i] = static_cast<int64_t>(cells.counts[group(i)]); });
  } else if (segments.indptr) {
    each([&](int i) { counts[i] = segments.indptr[group(i) + 1] - segments.indptr[group(i)]; });
#pragma unroll 1
    for (int i = 0; i < 2 * kFinishBatch && place.column == 0; ++i) {
      if (const int64_t end = group(i / 2) + i % 2;
          !segments.check_offset(end, segments.indptr[end], faults)) {
        return;
      }
    }
  }
  const int64_t origin = segments.row_offset(place.slice, 0) + place.column;
  decltype(accumulation.decode({}, 0)) states[kFinishBatch];
  each([&](int i) { states[i] = accumulation.decode(own[i], origin); });
  each([&](int i) {
    if (first + i * grid.teams < segments.groups) {
      accumulation.reducer.finish(
          states[i],
          {group(i), segments.group_offset(place.slice, group(i)) + place.column, counts[i]});
    }
  });
}

template <class Accumulation>
void finish(const Accumulation& accumulation, const Cells<typename Accumulation::Cell>& cells,
            const kernel::CudaContext& context) {
  const Segments& segments = accumulation.segments();
  const Grid grid =
      Grid::across(segments.width, {}).split(segments.groups, 1, kFinishBatch, kFinishBatch);
  launch_dependent(finish_cells<Accumulation>, grid.blocks(segments.slices), kThreads, context,
                   accumulation, grid, cells, context.faults);
}

template <class T>
void sum(const ReduceParams& params, const kernel::CudaContext& context) {
  const Segments& segments = params.segments;
  const AtomicSum<T> plain{{{params}}, {}};
  const bool counts = plain.reducer.needs_count();
  if (segments.indptr &&
      !(std::is_same_v<SumCell<T>, float> && sums_in_buckets(segments, sizeof(T), counts))) {
    sum_sorted(params, context);
    return;
  }
  const bool needs_copy = sizeof(T) != sizeof(SumCell<T>);
  const auto add_up = [&](const auto& accumulation) {
    const bool in_place = !needs_copy && segments.width % accumulation.kColumns == 0;
    const auto cells =
        accumulate_by_index(accumulation, context, counts, in_place ? params.out : nullptr);
    if (!in_place || params.start != nullptr || counts) {
      finish(plain, cells, context);
    }
  };
  if constexpr (std::is_same_v<SumCell<T>, float>) {
    const bool takes_packs = dealing_pays(segments.rows, segments.groups, segments.width) ||
                             (kernel::cuda::device_limits().has_clusters &&
                              !has_few_groups(segments) && sums_in_packs(segments, needs_copy));
    if (takes_packs && !sums_in_buckets(segments, sizeof(T), counts)) {
      segments.width % 4 == 0 && segments.aligned ? add_up(PackedSum<T, false>{params})
                                                  : add_up(PackedSum<T, true>{params});
      return;
    }
  }
  add_up(plain);
}

template <class T, bool kLastTie>
void extreme_by_index(const ReduceParams& params, const kernel::CudaContext& context) {
  const auto highest = [&]() -> const Word* {
    if constexpr (sizeof(T) == sizeof(Word)) {
      return accumulate_by_index(HighestRank<T>{{{params}}, {}}, context).values;
    } else {
      return nullptr;
    }
  };
  const AtomicExtreme<T, kLastTie> extreme{{{params}}, {}, highest()};
  finish(extreme, accumulate_by_index(extreme, context), context);
}

}  // namespace
}  // namespace cuda

void run(const ReduceParams& params, const kernel::CudaContext& context) {
  kernel::visit_arithmetic(params.dtype, [&](auto element) {
    using T = decltype(element);
    if (params.arg == nullptr) {
      cuda::sum<T>(params, context);
    } else if (params.segments.indptr) {
      cuda::extreme_sorted(params, context);
    } else if (params.last_tie) {
      cuda::extreme_by_index<T, true>(params, context);
    } else {
      cuda::extreme_by_index<T, false>(params, context);
    }
  });
}

}  // namespace offgrid::segment
