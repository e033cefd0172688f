// The iteration policy. An iterator tells a kernel which tokens one work tile holds, which stream
// past them, and which pairs count. The kernels know no pattern themselves.
//
//   Iterator(params, tiling, work)
//   sample(), document()
//   has_rows()                  false for a work tile that is unused
//   resident(row)               a Row, which is a Token and whatever `visible` needs of it
//   partial(Row)                where in Partials the row's results go, or -1
//   steps(), seek(first, count) the steps, of which `next` may skip some; and only a part of them
//   next()                      moves to the first or the next step, if there is one
//   streamed(column)            a Token of that step
//   corner()                    of the columns
//   is_box()                    they fill the box at that corner, so TMA may load them
//   sees_all(row)               all pairs of the row are known to count
//   visible(row, word)          a bit for each of the columns from 32 word on, or with
//   kMasksByColumn visible_rows(column, word)  the same for rows
//   has_intervals()             in this step, each row sees consecutive columns, and then
//   columns_seen(row)           gives them, with no care for the step's ends
//
// A pair with a column that does not exist never counts. Sequence::mask is left to the kernels. On
// CUDA, a whole warp calls each function together.
#pragma once

#include <cstdint>

#include "attention/core/patterns/tiling.h"
#ifdef __CUDACC__
#include "core/kernel/cuda/warp.cuh"
#endif

namespace offgrid::attention {

struct Token {
  int index;  // -1 for none
  int head;

  [[nodiscard]] OFFGRID_KERNEL_FN bool exists() const { return index >= 0; }
};

// Columns that are consecutive tokens start at (token, 0, sample). On a grid, the samples follow
// each other along the outermost axis.
struct Corner {
  int inner;
  int middle;
  int outer;
};

constexpr int kNever = INT32_MAX;

// The least of value(0) to value(count - 1), or kNever. On CUDA the lanes share the calls.
template <class Value>
OFFGRID_KERNEL_FN int min_over(int count, const Value& value) {
  int least = kNever;
#ifdef __CUDACC__
  OFFGRID_NO_UNROLL
  for (int i = static_cast<int>(threadIdx.x) % kWordBits; i < count; i += kWordBits) {
    least = kernel::min(least, value(i));
  }
  return __reduce_min_sync(~0U, least);
#else
  for (int i = 0; i < count; ++i) {
    least = kernel::min(least, value(i));
  }
  return least;
#endif
}

// The hull of those of interval(0) to interval(count - 1) that are not empty.
template <class IntervalAt>
OFFGRID_KERNEL_FN Interval hull_over(int count, const IntervalAt& interval) {
  const int begin = min_over(count, [&](int i) {
    const Interval each = interval(i);
    return each.is_empty() ? kNever : each.begin;
  });
  const int end = -min_over(count, [&](int i) {
    const Interval each = interval(i);
    return each.is_empty() ? 0 : -each.end;
  });
  return begin < end ? Interval{begin, end} : Interval{0, 0};
}

// Bit i is holds(i).
template <class Predicate>
OFFGRID_KERNEL_FN uint32_t bits_where(const Predicate& holds) {
#ifdef __CUDACC__
  return __ballot_sync(~0U, holds(static_cast<int>(threadIdx.x) % kWordBits) ? 1 : 0);
#else
  uint32_t bits = 0;
  for (int i = 0; i < kWordBits; ++i) {
    bits |= (holds(i) ? 1U : 0U) << i;
  }
  return bits;
#endif
}

// Offsets::document_of_block, which the lanes of a warp search together on CUDA.
OFFGRID_KERNEL_FN int document_of_tile(const Offsets& side, int tile, int tokens) {
#ifdef __CUDACC__
  const auto is_later = [&](int64_t n) {
    return side.starts_after(static_cast<int>(n), tile, tokens);
  };
  return side.offsets != nullptr
             ? static_cast<int>(kernel::cuda::warp_search(1, side.count, is_later)) - 1
             : 0;
#else
  return side.document_of_block(tile, tokens);
#endif
}

// What iterators share, and the answers of one that has no shortcuts.
class IteratorBase {
 public:
  static constexpr bool kMasksByColumn = false;

  OFFGRID_KERNEL_FN IteratorBase(const AttentionParams& params, const Tiling& tiling, int work)
      : params_(params), tiling_(tiling), place_(tiling.place(work)) {}

  [[nodiscard]] OFFGRID_KERNEL_FN int sample() const { return place_.sample; }
  [[nodiscard]] static OFFGRID_KERNEL_FN Document document() { return {}; }
  [[nodiscard]] static OFFGRID_KERNEL_FN bool has_rows() { return true; }
  [[nodiscard]] static OFFGRID_KERNEL_FN int partial(Token /*row*/) { return -1; }
  [[nodiscard]] static OFFGRID_KERNEL_FN Corner corner() { return {}; }
  [[nodiscard]] static OFFGRID_KERNEL_FN bool is_box() { return false; }
  [[nodiscard]] static OFFGRID_KERNEL_FN bool sees_all(Token /*row*/) { return false; }
  [[nodiscard]] static OFFGRID_KERNEL_FN bool has_intervals() { return false; }
  [[nodiscard]] static OFFGRID_KERNEL_FN Interval columns_seen(Token /*row*/) { return {}; }

 protected:
  [[nodiscard]] OFFGRID_KERNEL_FN int steps_over(int tokens) const {
    return tiling_.by_columns.quotient(tokens + tiling_.columns - 1);
  }

  const AttentionParams& params_;
  const Tiling& tiling_;
  TilePlace place_;
};

}  // namespace offgrid::attention
