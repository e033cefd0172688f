// Conversions between indices, indptrs and sorted orders.
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <utility>

#include "segment/cpu/tiles.h"
#include "segment/elementwise.h"

namespace offgrid::segment {
namespace {

using kernel::FaultKind;
using kernel::cpu::parallel_for;

// Calls body(part) for each part, a thread to each.
template <class Body>
void for_each_part(int64_t parts, const Body& body) {
  parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      body(part);
    }
  });
}

// Row i writes the offsets of the groups that start at it; the row past the end writes the rest.
template <class Offset>
void write_offsets(const IndptrParams& params, int64_t begin, int64_t end,
                   const kernel::FaultSink& faults) {
  auto* indptr = static_cast<Offset*>(params.indptr);
  int64_t previous = begin > 0 ? params.index[begin - 1] : -1;
  if (begin > 0 && !kernel::in_range(previous, params.groups)) {
    return;  // the owner of that row reports it
  }
  for (int64_t row = begin; row < end; ++row) {
    const int64_t group = row < params.rows ? params.index[row] : params.groups;
    if (row < params.rows && !kernel::in_range(group, params.groups)) {
      faults.report({FaultKind::kIndexOutOfRange, row, group, params.groups});
      return;
    }
    if (group < previous) {
      faults.report({FaultKind::kIndexNotSorted, row, group, previous});
      return;
    }
    while (previous < group) {
      indptr[++previous] = static_cast<Offset>(row);
    }
  }
}

}  // namespace

void run(const IndptrParams& params, const kernel::CpuContext& context) {
  kernel::visit_integer(params.indptr_is_int64, [&](auto offset) {
    parallel_for(params.rows + 1, cpu::kGrainElements, [&](int64_t begin, int64_t end) {
      write_offsets<decltype(offset)>(params, begin, end, context.faults);
    });
  });
}

// A counting sort. Each thread counts a range of rows, and later places it behind the same group's
// rows from earlier ranges.
void run(const SortParams& params, const kernel::CpuContext& context) {
  const int64_t groups = params.groups;
  const auto parts = std::clamp<int64_t>(params.rows / std::max(groups, cpu::kGrainElements), 1,
                                         kernel::cpu::thread_count());
  const int64_t share = kernel::ceil_div(params.rows, parts);
  auto* cursors = context.scratch->take<uint32_t>(parts * groups);

  std::atomic<bool> valid{true};
  for_each_part(parts, [&](int64_t part) {
    uint32_t* counts = cursors + part * groups;
    std::fill_n(counts, groups, 0);
    for (int64_t row = part * share; row < std::min((part + 1) * share, params.rows); ++row) {
      const int64_t group = params.index[row];
      if (!kernel::in_range(group, groups)) {
        context.faults.report({FaultKind::kIndexOutOfRange, row, group, groups});
        valid = false;
        return;
      }
      ++counts[group];
    }
  });
  if (!valid) {
    return;
  }

  uint32_t placed = 0;
  for (int64_t group = 0; group < groups; ++group) {
    params.indptr[group] = placed;
    for (int64_t part = 0; part < parts; ++part) {
      placed += std::exchange(cursors[part * groups + group], placed);
    }
  }
  params.indptr[groups] = placed;

  for_each_part(parts, [&](int64_t part) {
    uint32_t* next = cursors + part * groups;
    for (int64_t row = part * share; row < std::min((part + 1) * share, params.rows); ++row) {
      params.order[next[params.index[row]]++] = static_cast<uint32_t>(row);
    }
  });
}

void run(const JoinParams& params, const kernel::CpuContext& context) {
  parallel_for(params.batches * params.length, cpu::kGrainElements,
               [&](int64_t begin, int64_t end) {
                 for (int64_t i = begin; i < end; ++i) {
                   join_element(params, i, context.faults);
                 }
               });
}

}  // namespace offgrid::segment
