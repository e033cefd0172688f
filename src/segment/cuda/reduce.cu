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
    if (cell != 0) {
      const auto low = static_cast<uint32_t>(cell);
      const uint32_t position = kLastTie ? low - 1 : ~low;
      this->reducer.add(state, this->load(origin + position * this->segments().width, 1), position);
    }
    return state;
  }
};

// A thread owns one result.
template <class Accumulation>
__global__ void __launch_bounds__(kThreads)
    finish_cells(const __grid_constant__ Accumulation accumulation, const Grid grid,
                 const Cells<typename Accumulation::Cell> cells) {
  const Segments& segments = accumulation.segments();
  const Place place = grid.place();
  const int64_t group = place.tile * grid.teams + place.team;
  if (place.active && group < segments.groups) {
    const int64_t offset = segments.group_offset(place.slice, group) + place.column;
    const int64_t count = cells.counts != nullptr ? static_cast<int64_t>(cells.counts[group]) : 1;
    const int64_t origin = segments.row_offset(place.slice, 0) + place.column;
    accumulation.reducer.finish(
        accumulation.decode(cells.column(segments, place, 0)[group * cells.pitch], origin),
        {group, offset, count});
  }
}

template <class Accumulation>
void finish(const Accumulation& accumulation, const Cells<typename Accumulation::Cell>& cells,
            const kernel::CudaContext& context) {
  const Segments& segments = accumulation.segments();
  const Grid grid = Grid::across(segments.width, {}).split(segments.groups, 1, 1, 1);
  kernel::cuda::launch(finish_cells<Accumulation>, grid.blocks(segments.slices), kThreads, context,
                       accumulation, grid, cells);
}

template <class T>
void sum_by_index(const ReduceParams& params, const kernel::CudaContext& context) {
  const Segments& segments = params.segments;
  const AtomicSum<T> sum{{{params}}, {}};
  const bool counts = sum.reducer.needs_count();
  const bool is_result = sizeof(T) == sizeof(SumCell<T>) && params.start == nullptr && !counts;
  const auto add_up = [&](const auto& accumulation) {
    const bool in_place = is_result && segments.width % accumulation.kColumns == 0;
    const auto cells =
        accumulate_by_index(accumulation, context, counts, in_place ? params.out : nullptr);
    if (!in_place) {
      finish(sum, cells, context);
    }
  };
  if constexpr (std::is_same_v<SumCell<T>, float>) {
    if (kernel::cuda::device_limits().has_clusters && !has_few_groups(segments) &&
        sums_in_packs(segments, /*needs_finish=*/!is_result)) {
      segments.width % 4 == 0 && segments.aligned ? add_up(PackedSum<T, false>{params})
                                                  : add_up(PackedSum<T, true>{params});
      return;
    }
  }
  add_up(sum);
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
  if (!params.segments.indptr) {
    kernel::visit_arithmetic(params.dtype, [&](auto element) {
      using T = decltype(element);
      if (params.arg == nullptr) {
        cuda::sum_by_index<T>(params, context);
      } else if (params.last_tie) {
        cuda::extreme_by_index<T, true>(params, context);
      } else {
        cuda::extreme_by_index<T, false>(params, context);
      }
    });
  } else if (params.arg != nullptr) {
    cuda::extreme_sorted(params, context);
  } else {
    cuda::sum_sorted(params, context);
  }
}

}  // namespace offgrid::segment
