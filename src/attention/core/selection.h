// The blocks of keys that each query has selected.
//
// A list belongs to one sample, list head and query, and has list_length entries. An entry is the
// interval of keys that the query sees of one block. The query heads that share a list are its
// group.
#pragma once

#include <cstdint>

#include "attention/core/interval.h"
#include "core/kernel/fast_divisor.h"

namespace offgrid::attention {

// Kernels count entries, and the keys of a list, in 32 bits.
constexpr int64_t kMaxEntries = int64_t{1} << 30;

// A longer block holds no more keys.
constexpr int selected_block_size(int64_t block_size, int64_t keys) {
  return static_cast<int>(kernel::min(block_size, kernel::max<int64_t>(keys, 1)));
}

struct Selection {
  kernel::FastDivisor list_heads;
  kernel::FastDivisor group;
  kernel::FastDivisor queries;
  kernel::FastDivisor list_length;
  kernel::FastDivisor block_size;
  const Interval* entries;  // [batch, list heads, queries, list_length], or sorted

  // The rest is for entries that are sorted by block, within segments. Empty ones come last.
  int sorted_entries;
  const int* order;  // where each entry was before

  // Forward and dQ: a segment is a stretch of one list head's queries. A launch takes some of them.
  int stretch;
  kernel::FastDivisor stretches;  // of a list head
  int first_segment;
  int segments;
  int first_entry;  // of the first segment

  // dK and dV: a segment is all lists of a key head.
  const int64_t* indptr;  // [batch, key heads, blocks + 1]

  // Over all samples and list heads.
  [[nodiscard]] OFFGRID_SHARED_FN int first_list_of(int segment) const {
    return stretches.quotient(segment) * queries.value + stretches.remainder(segment) * stretch;
  }
};

}  // namespace offgrid::attention
