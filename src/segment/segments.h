// The problem that both segment engines solve, and what they ask of the arithmetic they run.
//
// Values are dense [slices, rows, width], results [slices, groups, width], and every slice is
// grouped alike. W below is a lane policy (cpu::Simd, cuda::Unrolled or cuda::SpacedBy): a functor
// handles W::kLanes columns at once, from the element `offset` on. Two threads may take the same
// column, so results must not overwrite operands.
//
// A reducer `R<T, W>{params}` folds each group's rows into one result:
//   Input input()                                where rows come from: OneInput or TwoInputs
//   State identity()
//   void add(State&, Row, uint32_t position)     called in order of position
//   State merge(State earlier, State later)
//   void finish(State, Group)                    stores the result
//
// A reducer that follows edges reads, for each sorted row (an edge), the node that
// `params.neighbours` names, one of `params.nodes`. There is one slice. In place of an Input it
// has:
//   Lane lane(int64_t column)                    what stays the same from edge to edge
//   State open(Lane, int64_t group)              the state to which a group's edges are added
//   Row load(Lane, uint32_t node, uint32_t edge)
//   void complete(Row&, Lane, node, edge)        loads that depend on what `load` brought
//   void prefetch(Lane, node), prefetch_edge(Lane, edge)
//   kBatch                                       the rows that a GPU thread has registers for
//   kRowsAhead                                   how far ahead it prefetches, or 0
//
// A mapper `M<T, W>{params}` writes each row from something that its group shares:
//   Input input()                                NoInput if rows are only written
//   Shared share(int64_t group, int64_t offset)
//   void write(int64_t offset, Shared, Row, int64_t position)
//   void clear(int64_t offset)                   for a row that belongs to no group
//
// A reducer whose finish only leaves something for a mapper can hand it over directly instead:
//   Shared conclude(State, Group)
//
// Both have kVectorizes, false if W must have a single lane.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/kernel/config.h"
#include "core/kernel/dtype.h"
#include "core/kernel/fault.h"

namespace offgrid::segment {

// Sorted positions and arg are 32-bit inside the kernels, and the last value means "none".
constexpr int64_t kMaxPositions = 0xfffffffe;

// So is a row's width.
constexpr int64_t kMaxWidth = 0xffffffff;

// The unit in which a GPU reads and writes its memory.
constexpr int64_t kSectorBytes = 32;

// Rows are grouped by `index`, by `indptr` (through `order`, if given), or by both alike.
struct Segments {
  kernel::IndexView index;          // [rows]: each row's group
  kernel::IndexView indptr;         // [groups + 1]: where each group starts in sorted order
  const uint32_t* order = nullptr;  // [rows]: the position of each sorted row
  int64_t slices = 1;
  int64_t rows = 0;
  int64_t groups = 0;
  int64_t width = 1;
  int64_t widest_pack = kMaxWidth;  // the most columns that a functor may take at once
  bool aligned = true;              // every operand starts on 16 bytes
  bool covers_rows = false;         // indptr must run from 0 to rows

  // Callers by name can pass any `order`, so it is clamped.
  [[nodiscard]] OFFGRID_KERNEL_FN int64_t position(int64_t sorted_row) const {
    return order == nullptr ? sorted_row : kernel::min<int64_t>(order[sorted_row], rows - 1);
  }

  // Reports what is wrong with indptr[i], which is `offset`, and returns false.
  [[nodiscard]] OFFGRID_KERNEL_FN bool check_offset(int64_t i, int64_t offset,
                                                    const kernel::FaultSink& faults) const {
    using kernel::FaultKind;
    const int64_t previous = i > 0 ? indptr[i - 1] : 0;
    if (covers_rows && i == 0 && offset != 0) {
      faults.report({FaultKind::kFirstOffset, i, offset, 0});
    } else if (covers_rows && indptr[groups] != rows && (i == groups || offset > rows)) {
      faults.report({FaultKind::kLastOffset, groups, indptr[groups], rows});
    } else if (!kernel::in_range(offset, rows + 1)) {
      faults.report({FaultKind::kOffsetOutOfRange, i, offset, rows});
    } else if (offset < previous) {
      faults.report({FaultKind::kOffsetDecreases, i, offset, previous});
    } else {
      return true;
    }
    return false;
  }

  // Reports a `group` that does not exist, and returns false.
  [[nodiscard]] OFFGRID_KERNEL_FN bool check_group(int64_t row, int64_t group,
                                                   const kernel::FaultSink& faults) const {
    if (kernel::in_range(group, groups)) {
      return true;
    }
    faults.report({kernel::FaultKind::kIndexOutOfRange, row, group, groups});
    return false;
  }

  // Work is balanced over the merge path of rows and offsets, in which indptr[i] is item
  // indptr[i] + i. Equal shares of that list spread hubs and runs of empty groups alike. Offset i
  // closes "slot" i, which is group i - 1; the first and last slots hold rows of no group.
  [[nodiscard]] OFFGRID_SHARED_FN int64_t items() const { return rows + groups + 1; }

  [[nodiscard]] OFFGRID_SHARED_FN bool slot_is_group(int64_t slot) const {
    return kernel::in_range(slot - 1, groups);
  }

  [[nodiscard]] OFFGRID_SHARED_FN int64_t row_offset(int64_t slice, int64_t row) const {
    return (slice * rows + row) * width;
  }

  [[nodiscard]] OFFGRID_SHARED_FN int64_t group_offset(int64_t slice, int64_t group) const {
    return (slice * groups + group) * width;
  }
};

struct Group {
  int64_t id;
  int64_t offset;  // of the functor's first column in the result
  int64_t count;
};

template <class Reducer, class = void>
constexpr bool kFollowsEdges = false;
template <class Reducer>
constexpr bool kFollowsEdges<Reducer, std::void_t<typename Reducer::Lane>> = true;

struct NoInput {
  struct Row {};
  [[nodiscard]] OFFGRID_KERNEL_FN static Row load(int64_t /*offset*/) { return {}; }
  static OFFGRID_KERNEL_FN void prefetch(int64_t /*offset*/) {}
};

// Rows stay raw until they are used, so that many loads can be in flight in few registers.
template <class T, class W>
struct OneInput {
  using Row = typename W::template Raw<T>;
  const void* data;

  [[nodiscard]] OFFGRID_KERNEL_FN Row load(int64_t offset) const {
    return W::fetch(static_cast<const T*>(data) + offset);
  }
  OFFGRID_KERNEL_FN void prefetch(int64_t offset) const {
    kernel::prefetch(static_cast<const T*>(data) + offset);
  }
};

template <class T, class W>
struct TwoInputs {
  struct Row {
    typename OneInput<T, W>::Row first;
    typename OneInput<T, W>::Row second;
  };
  OneInput<T, W> first;
  OneInput<T, W> second;

  [[nodiscard]] OFFGRID_KERNEL_FN Row load(int64_t offset) const {
    return {first.load(offset), second.load(offset)};
  }
  OFFGRID_KERNEL_FN void prefetch(int64_t offset) const {
    first.prefetch(offset);
    second.prefetch(offset);
  }
};

// Typed access for functors: elements are T in memory and A in registers.
template <class T, class A, class W>
struct Elements {
  using Pack = typename W::template Pack<A>;

  static OFFGRID_KERNEL_FN Pack splat(A value) { return W::template splat<A>(value); }
  static OFFGRID_KERNEL_FN Pack widen(typename W::template Raw<T> raw) {
    return W::template widen<A, T>(raw);
  }
  static OFFGRID_KERNEL_FN Pack load(const void* data, int64_t offset) {
    return W::template load<A>(static_cast<const T*>(data) + offset);
  }
  static OFFGRID_KERNEL_FN void store(void* data, int64_t offset, Pack value) {
    W::store(static_cast<T*>(data) + offset, value);
  }
};

// The base of every mapper. One that reads rows declares its own Input and input().
template <class T, class W, class Params>
struct RowWriter {
  using Input = NoInput;
  using Raw = typename W::template Raw<T>;
  static constexpr bool kVectorizes = true;

  Params params;

  static OFFGRID_KERNEL_FN Input input() { return {}; }
  [[nodiscard]] OFFGRID_KERNEL_FN T* target(int64_t offset) const {
    return static_cast<T*>(params.out) + offset;
  }
  OFFGRID_KERNEL_FN void clear(int64_t offset) const { W::put(target(offset), Raw{}); }
};

}  // namespace offgrid::segment
