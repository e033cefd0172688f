// What MRA's CPU and CUDA kernels must agree on.
#pragma once

#include <cstdint>

#include "attention/mra/kernels.h"
#include "core/kernel/ordered_key.h"

namespace offgrid::attention {

struct BlockPair {
  int64_t row;
  int64_t column;
  bool is_valid;
};

// Entry i, counted over all matrices. One that is out of range is reported.
OFFGRID_KERNEL_FN BlockPair pair_at(const Entries& entries, int64_t i,
                                    const kernel::FaultSink& faults) {
  const int64_t index = entries.indices[i];
  if (!kernel::in_range(index, entries.rows * entries.columns)) {
    faults.report({kernel::FaultKind::kIndexOutOfRange, i, index, entries.rows * entries.columns});
    return {0, 0, false};
  }
  if (const auto low = static_cast<uint32_t>(index); (index | entries.columns) >> 32 == 0) {
    // Far fewer instructions on a GPU.
    return {low / static_cast<uint32_t>(entries.columns),
            low % static_cast<uint32_t>(entries.columns), true};
  }
  return {index / entries.columns, index % entries.columns, true};
}

// How many of MRA-2's priors favour any of a row's columns from `first` to `last`.
OFFGRID_KERNEL_FN int priors_of(const SelectParams& p, int row, int first, int last) {
  const int distance = kernel::max(first - row, row - last);
  // In 32 bits, for a GPU's loops.
  const auto leading = static_cast<int>(kernel::min<int64_t>(p.first_blocks, p.table.tiles));
  const int reach =
      p.diagonal_blocks > 0
          ? static_cast<int>(kernel::min<int64_t>(p.diagonal_blocks / 2, p.table.tiles))
          : INT32_MIN;
  return (row < leading ? 1 : 0) + (first < leading ? 1 : 0) + (distance <= reach ? 1 : 0);
}

// A live pair's rank in MRA-2's selection. It is never 0, which stands for a pair that is not live.
template <class A>
OFFGRID_KERNEL_FN kernel::Bits<sizeof(A)> selection_key(A logit, A row_max, int priors) {
  constexpr A kPriorBonus = 5000;
  return kernel::ordered_key(logit - row_max + kPriorBonus * static_cast<A>(priors));
}

template <class A>
OFFGRID_KERNEL_FN kernel::Bits<sizeof(A)> selection_key(const SelectParams& p, int row, int column,
                                                        A logit, A row_max) {
  return selection_key(logit, row_max, priors_of(p, row, column, column));
}

}  // namespace offgrid::attention
