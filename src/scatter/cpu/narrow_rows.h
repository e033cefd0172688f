// Exponentials of rows that fill no vector. Their lanes lie along the rows instead of across them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "scatter/exponential.h"
#include "segment/cpu/tiles.h"

namespace offgrid::scatter::cpu {

using segment::cpu::GroupSpan;
using segment::cpu::Packs;

template <class T>
using Wide = kernel::cpu::Avx2<32 / sizeof(kernel::Accumulator<T>)>;

// Takes the place of PlainRows for SumOfExponentials. A column of the tile is first copied in
// sorted order, in a loop that no group's end interrupts, so that many loads are under way.
template <class T, class Single>
class ExponentialRows {
 public:
  using Reducer = SumOfExponentials<T, Single>;

  ExponentialRows(const Reducer& reducer, int64_t slice, const Packs<Single>& packs)
      : reducer_(&reducer), slice_(slice), columns_(packs.count) {}

  // Calls deliver(Group, column, state) for each column of each group.
  template <class Deliver>
  void reduce(const GroupSpan& span, const Deliver& deliver) const {
    const segment::Segments& segments = reducer_->params.segments;
    const int64_t rows = std::min(segments.indptr[span.end_group], span.end_row) - span.first_row;
    std::array<A, segment::cpu::kMaxTileItems + W::kLanes> values;
    std::fill_n(values.data() + rows, W::kLanes, 0);
    for (int64_t column = 0; column < columns_; ++column) {
      for (int64_t row = 0; row < rows; ++row) {
        values[row] = Reducer::Values::load(
            reducer_->params.src,
            segments.row_offset(slice_, segments.position(span.first_row + row)) + column);
      }
      span.for_each(segments, [&](int64_t group, int64_t begin, int64_t end) {
        deliver({group, segments.group_offset(slice_, group) + column, end - begin}, column,
                state_of(values.data() + (begin - span.first_row), end - begin));
      });
    }
  }

 private:
  using A = kernel::Accumulator<T>;
  using W = Wide<T>;
  using Values = segment::Elements<A, A, W>;
  using Pack = typename Values::Pack;

  // Reads up to a pack past the last value.
  static typename Reducer::State state_of(const A* values, int64_t count) {
    constexpr std::array<A, 8> kLaneNumbers{0, 1, 2, 3, 4, 5, 6, 7};
    const auto where_inside = [&](int64_t first, Pack inside, A outside) {
      return W::select(
          Values::load(kLaneNumbers.data(), 0) < Values::splat(static_cast<A>(count - first)),
          inside, Values::splat(outside));
    };
    constexpr A kLowest = -kernel::kInfinity<A>;
    const auto higher = [](auto a, auto b) { return b > a ? b : a; };

    Pack peaks = Values::splat(kLowest);
    for (int64_t i = 0; i < count; i += W::kLanes) {
      peaks = higher(peaks, where_inside(i, Values::load(values, i), kLowest));
    }
    const A highest = fold<W::kLanes>(peaks, 0, higher);

    const Pack top = Values::splat(highest);
    Pack sums = Values::splat(0);
    for (int64_t i = 0; i < count; i += W::kLanes) {
      const Pack x = where_inside(i, Values::load(values, i), highest);
      // Equal infinities are 0 apart.
      const Pack gap = W::select(x == top, Values::splat(0), x - top);
      sums += where_inside(i, W::exp_nonpositive(gap), 0);
    }
    return {highest, fold<W::kLanes>(sums, 0, [](A a, A b) { return a + b; })};
  }

  // Joins kCount lanes as a tree, whose branches do not wait for each other.
  template <int kCount, class Join>
  static A fold(const Pack& pack, int first, const Join& join) {
    if constexpr (kCount == 1) {
      return pack[first];
    } else {
      return join(fold<kCount / 2>(pack, first, join),
                  fold<kCount / 2>(pack, first + kCount / 2, join));
    }
  }

  const Reducer* reducer_;
  int64_t slice_;
  int64_t columns_;
};

// Maps a block of rows as one long row, after giving each element its group's shift and scale.
// Needs an index, at most kMaxColumns columns, and a pack of elements in each slice.
template <int kMaxColumns, template <class, class> class Mapper, class T>
void map_as_long_rows(const StatisticParams& params, const kernel::FaultSink& faults) {
  using A = kernel::Accumulator<T>;
  using W = Wide<T>;
  using Coefficients = segment::Elements<A, A, W>;
  constexpr int64_t kBlockRows = 512;
  using Block = std::array<A, kBlockRows * kMaxColumns>;
  const int64_t blocks = kernel::ceil_div(params.segments.rows, kBlockRows);
  const auto map_block = [&](int64_t task) {
    const Mapper<T, W> mapper{{{params}}};
    const segment::Segments& segments = mapper.params.segments;
    const int64_t slice = task / blocks;
    // The blocks are of nearly equal size, so that the last one also fills a pack.
    const int64_t begin = task % blocks * segments.rows / blocks;
    const int64_t end = (task % blocks + 1) * segments.rows / blocks;
    Block shifts;
    Block scales;
    for (int64_t column = 0; column < segments.width; ++column) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t group = segments.index[row];
        if (!segments.check_group(row, group, faults)) {
          return;
        }
        const int64_t from = segments.group_offset(slice, group) + column;
        const int64_t to = (row - begin) * segments.width + column;
        shifts[to] = static_cast<const A*>(mapper.params.shift)[from];
        scales[to] = static_cast<const A*>(mapper.params.scale)[from];
      }
    }
    Packs<W>::whole_row((end - begin) * segments.width).for_each([&](int64_t, int64_t element) {
      const int64_t offset = segments.row_offset(slice, begin) + element;
      mapper.write(
          offset,
          {Coefficients::load(shifts.data(), element), Coefficients::load(scales.data(), element)},
          mapper.input().load(offset), 0);
    });
  };
  segment::cpu::run_tasks<W>(params.segments.slices * blocks, kBlockRows * params.segments.width,
                             map_block);
}

}  // namespace offgrid::scatter::cpu
