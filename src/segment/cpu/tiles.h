// How the CPU engine cuts a problem into tasks: a slice, a tile of the merge path of rows and
// offsets, and a block of columns. The cut depends on sizes alone, so results do not depend on the
// number of threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <type_traits>

#include "core/kernel/cpu/avx2.h"
#include "core/kernel/cpu/avx512.h"
#include "segment/segments.h"

namespace offgrid::segment::cpu {

constexpr int kMaxPacks = 64;                // a task's states stay in the L1 cache
constexpr int64_t kGrainElements = 1 << 15;  // less is not worth waking a thread
constexpr int64_t kMaxTileItems = 4096;
constexpr int64_t kCacheLine = 64;

using kernel::cpu::kNeedsAvx2;

// The lane policy of a functor that takes all of a row at once.
struct WholeRow {
  static constexpr int64_t kLanes = kMaxWidth;
};

// Calls visitor(W{}) with the widest lane policy that the processor and `width` allow.
template <class T, bool kVectorizes, class Visitor>
void visit_lanes(int64_t width, const Visitor& visitor) {
  using kernel::cpu::Avx2;
  constexpr int kNarrow = 16 / sizeof(kernel::Comparable<T>);
  // Without F16C, each conversion of a half takes a dozen instructions. The few processors that
  // lack it take single lanes.
  constexpr bool kIsHalf = std::is_same_v<T, kernel::Half>;
  if constexpr (kVectorizes) {
    if (width >= 2 * kNarrow && kernel::cpu::use_avx2()) {
      visitor(Avx2<2 * kNarrow>{});
      return;
    }
    if constexpr (std::is_same_v<kernel::Comparable<T>, float>) {
      if (width > 1 && kernel::cpu::use_avx2()) {
        width >= 4 ? visitor(Avx2<4>{}) : visitor(Avx2<2>{});
        return;
      }
    }
    if constexpr (kIsHalf) {
      if (kernel::cpu::use_avx2()) {
        visitor(Avx2<1>{});
        return;
      }
    } else if (width >= kNarrow) {
      visitor(kernel::cpu::Simd<kNarrow>{});
      return;
    }
  }
  visitor(kernel::cpu::Simd<1>{});
}

// The same up to AVX-512, for floating sums whose speed is that of their loads.
template <class T, class Visitor>
void visit_sum_lanes(int64_t width, const Visitor& visitor) {
  if constexpr (std::is_same_v<kernel::Accumulator<T>, float>) {
    if (width >= kernel::cpu::Avx512::kLanes && kernel::cpu::use_avx512()) {
      visitor(kernel::cpu::Avx512{});
      return;
    }
  }
  visit_lanes<T, true>(width, visitor);
}

// Runs `body`, and all that it calls, in the instruction set that W needs.
template <class W, class Body>
void compiled_for(const Body& body) {
  if constexpr (std::is_same_v<W, kernel::cpu::Avx512>) {
    kernel::cpu::with_avx512(body);
  } else if constexpr (kNeedsAvx2<W>) {
    kernel::cpu::with_avx2(body);
  } else {
    kernel::cpu::with_baseline(body);
  }
}

// Runs body(task) for every task.
template <class W, class Body>
void run_tasks(int64_t tasks, int64_t elements_per_task, const Body& body) {
  const int64_t grain = kernel::ceil_div(kGrainElements, std::max<int64_t>(elements_per_task, 1));
  kernel::cpu::balanced_for(tasks, grain, [&](int64_t begin, int64_t end) {
    compiled_for<W>([&] {
      for (int64_t task = begin; task < end; ++task) {
        body(task);
      }
    });
  });
}

// Consecutive packs of a row. A row's last pack is moved back to end at the last column, so no
// scalar tail is needed: the columns it shares are simply computed twice.
template <class W>
struct Packs {
  int64_t first_column;
  int64_t last_column;  // where the row's last pack starts
  int64_t count;

  static int64_t in_row(int64_t width) { return kernel::ceil_div<int64_t>(width, W::kLanes); }
  static Packs whole_row(int64_t width) { return {0, last_of(width), in_row(width)}; }

  // The last block takes the rest, since the last two packs may overlap.
  static int64_t blocks(int64_t width) {
    return std::max<int64_t>((in_row(width) - 1) / kStride, 1);
  }
  static Packs block(int64_t width, int64_t block) {
    const int64_t first = block * kStride;
    return {first * W::kLanes, last_of(width),
            block + 1 < blocks(width) ? kStride : in_row(width) - first};
  }

  [[nodiscard]] int64_t column(int64_t pack) const {
    return std::min(first_column + pack * W::kLanes, last_column);
  }

  // Calls body(pack, column) for each, with no test for the last one inside the loop.
  template <class Body>
  void for_each(const Body& body) const {
    for (int64_t pack = 0; pack < count - 1; ++pack) {
      body(pack, first_column + pack * W::kLanes);
    }
    body(count - 1, column(count - 1));
  }

 private:
  static constexpr int64_t kStride = kMaxPacks / 2;

  static int64_t last_of(int64_t width) { return std::max<int64_t>(width - W::kLanes, 0); }
};

// Calls body(functor, packs), inlined twice. Rows of a single pack in their own order get a copy
// that knows so at compile time, and keeps its state in registers. The functor is passed on by
// value, since a local one cannot alias what it writes.
template <class W, class Functor, class Body>
void specialize(const Functor& functor, const Packs<W>& packs, const Body& body) {
  if constexpr (std::is_same_v<W, WholeRow>) {
    body(Functor(functor), Packs<W>{0, 0, 1});
  } else if (functor.params.segments.width == W::kLanes &&
             functor.params.segments.order == nullptr) {
    Functor known = functor;
    known.params.segments.width = W::kLanes;
    known.params.segments.order = nullptr;
    body(known, Packs<W>{0, 0, 1});
  } else {
    body(Functor(functor), Packs<W>(packs));
  }
}

// Slots [first_slot, last_slot) close inside the tile; last_slot is still open at its end.
struct Tile {
  int64_t first_slot;
  int64_t last_slot;
  int64_t first_row;
  int64_t end_row;
};

// Consecutive groups, of which only the rows [first_row, end_row) count.
struct GroupSpan {
  int64_t first_group;
  int64_t end_group;
  int64_t first_row;
  int64_t end_row;

  // Calls body(group, begin, end) with each group's rows.
  template <class Body>
  void for_each(const Segments& segments, const Body& body) const {
    int64_t begin = first_row;
    for (int64_t group = first_group; group < end_group; ++group) {
      const int64_t end = std::min(segments.indptr[group + 1], end_row);
      body(group, begin, end);
      begin = end;
    }
  }
};

template <class W>
class Tiling {
 public:
  struct Task {
    int64_t slice;
    int64_t tile;
    Packs<W> packs;
  };

  explicit Tiling(const Segments& segments)
      : segments_(segments),
        blocks_(Packs<W>::blocks(segments.width)),
        tile_items_(std::clamp<int64_t>(
            std::max(kTileElements / segments.width, segments.items() / kEnoughTiles), kLeastItems,
            kMaxTileItems)),
        tiles_(kernel::ceil_div(segments.items(), tile_items_)) {}

  [[nodiscard]] int64_t tasks() const { return segments_.slices * blocks_ * tiles_; }
  [[nodiscard]] int64_t elements_per_task() const {
    return std::min(tile_items_, segments_.items()) * (segments_.width / blocks_ + kRowElements);
  }

  // Column blocks run fastest, so that a thread reads whole rows.
  [[nodiscard]] Task task(int64_t task) const {
    return {task / blocks_ / tiles_, task / blocks_ % tiles_,
            Packs<W>::block(segments_.width, task % blocks_)};
  }
  [[nodiscard]] int64_t tasks_per_tile() const { return blocks_; }

  [[nodiscard]] Tile tile(int64_t tile) const {
    const int64_t begin = tile * tile_items_;
    const int64_t end = std::min(begin + tile_items_, segments_.items());
    const int64_t first_slot = slot_at(begin);
    const int64_t last_slot = slot_at(end);
    return {first_slot, last_slot, begin - first_slot, end - last_slot};
  }

  [[nodiscard]] int64_t first_tile_of(int64_t slot) const {
    return (segments_.indptr[slot - 1] + slot) / tile_items_;
  }

 private:
  static constexpr int64_t kTileElements = 1 << 16;
  static constexpr int64_t kEnoughTiles = 256;
  // Threads can share wide rows only by columns, unless the functor takes them whole.
  static constexpr int64_t kLeastItems = std::is_same_v<W, WholeRow> ? 1 : 256;
  static constexpr int64_t kRowElements = 8;  // that take as long as finding a row does

  // The number of offsets among the first `item` items.
  [[nodiscard]] int64_t slot_at(int64_t item) const {
    int64_t low = 0;
    int64_t high = segments_.groups + 1;
    while (low < high) {
      const int64_t middle = low + (high - low) / 2;
      if (segments_.indptr[middle] + middle < item) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  Segments segments_;
  int64_t blocks_;
  int64_t tile_items_;
  int64_t tiles_;
};

// std::is_sorted, in blocks without a branch, which the compiler makes vector comparisons.
template <class Offset>
bool never_falls(const Offset* offsets, int64_t count) {
  constexpr int kBlock = 32;
  bool is_sorted = false;
  kernel::cpu::vectorised([&] {
    Offset any = 0;
    int64_t i = 0;
    for (; i + kBlock < count; i += kBlock) {
      for (int j = 0; j < kBlock; ++j) {
        any |= offsets[i + j + 1] < offsets[i + j] ? 1 : 0;
      }
    }
    is_sorted = any == 0 && std::is_sorted(offsets + i, offsets + count);
  });
  return is_sorted;
}

// Reports a bad offset, if there is one, and returns false.
inline bool check_indptr(const Segments& segments, const kernel::FaultSink& faults) {
  std::atomic<bool> valid{true};
  kernel::cpu::parallel_for(segments.groups + 1, kGrainElements, [&](int64_t begin, int64_t end) {
    const auto fails = [&](int64_t i) {
      return !segments.check_offset(i, segments.indptr[i], faults);
    };
    // Sorted offsets between two good ones are good.
    bool is_sorted = false;
    kernel::visit_integer(segments.indptr.is_int64, [&](auto offset) {
      const auto* offsets = static_cast<const decltype(offset)*>(segments.indptr.data);
      is_sorted = never_falls(offsets + begin, end - begin);
    });
    if (is_sorted && kernel::in_range(segments.indptr[end - 1], segments.rows + 1)) {
      if (fails(begin) || fails(end - 1)) {
        valid = false;
      }
      return;
    }
    for (int64_t i = begin; i < end && !fails(i); ++i) {
    }
    valid = false;
  });
  return valid;
}

// The offset of a row that is needed soon, to prefetch. The hardware cannot guess rows that are
// reached through `order`, and stops following the others at each page.
class Lookahead {
 public:
  Lookahead(const Segments& segments, int64_t element_bytes)
      : rows_(std::clamp<int64_t>(kBytes / (segments.width * element_bytes), 4,
                                  segments.order != nullptr ? 24 : kBytes)) {}

  [[nodiscard]] int64_t offset(const Segments& segments, int64_t slice, int64_t row) const {
    return segments.row_offset(slice, segments.position(std::min(row + rows_, segments.rows - 1)));
  }

 private:
  static constexpr int64_t kBytes = 4096;
  int64_t rows_;
};

// One pack in each cache line asks for the line ahead.
template <class T, class W>
constexpr int64_t kPacksPerLine = kCacheLine / (W::kLanes * sizeof(T));

}  // namespace offgrid::segment::cpu
