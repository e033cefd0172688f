// From a pass's parameters to its iterator.
#pragma once

#include "attention/core/patterns/box_iterator.h"
#include "attention/core/patterns/list_iterators.h"
#include "attention/core/patterns/range_iterator.h"

namespace offgrid::attention {

// The patterns that a kernel is compiled for.
constexpr unsigned pattern_bit(PatternKind kind) { return 1U << static_cast<unsigned>(kind); }
constexpr unsigned kRanges = pattern_bit(PatternKind::kRanges);
constexpr unsigned kBoxes = pattern_bit(PatternKind::kNeighborhood);
constexpr unsigned kLists = pattern_bit(PatternKind::kLists);
constexpr unsigned kSortedLists = pattern_bit(PatternKind::kSortedLists);
constexpr unsigned kAllPatterns = kRanges | kBoxes | kLists | kSortedLists;

template <class Iterator>
struct IteratorFactory {
  template <class Params>
  OFFGRID_KERNEL_FN Iterator operator()(const Params& params, const Tiling& tiling,
                                        int work) const {
    if constexpr (std::is_same_v<Iterator, RangeIterator<true>>) {
      return {params, tiling, work, params.query_hulls};
    } else {
      return {params, tiling, work};
    }
  }
};

// Calls visitor(the pattern's IteratorFactory).
template <unsigned kPatterns = kAllPatterns, class Params, class Visitor>
OFFGRID_KERNEL_FN void visit_pattern(const Params& params, const Visitor& visitor) {
  constexpr bool kTransposed = Params::kPass == Pass::kDkv;
  if constexpr ((kPatterns & kBoxes) != 0) {
    if (params.pattern == PatternKind::kNeighborhood) {
      visitor(IteratorFactory<BoxIterator<kTransposed>>{});
      return;
    }
  }
  if constexpr ((kPatterns & kLists) != 0 && Params::kPass == Pass::kForward) {
    if (params.pattern == PatternKind::kLists) {
      visitor(IteratorFactory<ListIterator>{});
      return;
    }
  }
  if constexpr ((kPatterns & kSortedLists) != 0) {
    if (params.pattern == PatternKind::kSortedLists) {
      visitor(IteratorFactory<
              std::conditional_t<kTransposed, SelectedKeyIterator, SortedEntryIterator>>{});
      return;
    }
  }
  if constexpr ((kPatterns & kRanges) != 0) {
    visitor(IteratorFactory<RangeIterator<kTransposed>>{});
  }
}

// Calls visitor(iterator of the work tile).
template <class Params, class Visitor>
OFFGRID_KERNEL_FN void visit_iterator(const Params& params, const Tiling& tiling, int work,
                                      const Visitor& visitor) {
  visit_pattern(params, [&](auto make) { visitor(make(params, tiling, work)); });
}

}  // namespace offgrid::attention
