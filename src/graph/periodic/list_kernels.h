// From a cell list to a sorted neighbour list and its plan.
//
// Rows are counted, summed up and filled with keys. A key's rank in its row is the edge's place.
// The list holds each edge's reverse, so a binary search gives the order by source with no sort.
#pragma once

#include <cstdint>

#include "core/kernel/heap.h"
#include "spatial/cell_list.h"

namespace offgrid::graph {

// Orders a centre's edges by neighbour, and then by image, which is the order of their shifts.
struct PairKey {
  static OFFGRID_KERNEL_FN int64_t of(int neighbour, const int (&image)[3]) {
    int64_t key = neighbour;
    for (const int steps : image) {
      key = key * kBase + (steps + spatial::kMaxImage);
    }
    return key;
  }
  // Returns the neighbour.
  static OFFGRID_KERNEL_FN int split(int64_t key, int (&image)[3]) {
    auto rest = static_cast<uint64_t>(key);
    for (int a = 3; a-- > 0; rest /= kBase) {
      image[a] = static_cast<int>(rest % kBase) - spatial::kMaxImage;
    }
    return static_cast<int>(rest);
  }

  static constexpr int kBase = 1024;
};

// A longer row is sorted by the thread that fills it, since ranking costs the square of its length.
constexpr int64_t kMaxRankedRow = 192;

// An item is a place in the cell list, so that neighbouring threads read the same candidates.
struct CountPairs {
  spatial::CellList cells;
  int64_t* degrees;

  OFFGRID_KERNEL_FN void operator()(int64_t place, const kernel::FaultSink& /*faults*/) const {
    int64_t count = 0;
    cells.for_each_neighbour(static_cast<int>(place), [&](int, uint32_t hits, const int (&)[3]) {
#ifdef __CUDACC__
      count += __popc(hits);
#else
      count += __builtin_popcount(hits);
#endif
    });
    degrees[cells.sorted[place].row] = count;
  }
};

// An item is an offset. A list that does not fit is left without edges.
struct OffsetPairs {
  int64_t atoms;
  int64_t capacity;
  bool allows_overflow;
  const int64_t* ends;  // the running sum of the degrees
  int64_t* indptr;
  int64_t* count;

  OFFGRID_KERNEL_FN void operator()(int64_t i, const kernel::FaultSink& faults) const {
    const int64_t total = atoms > 0 ? ends[atoms - 1] : 0;
    indptr[i] = i > 0 && total <= capacity ? ends[i - 1] : 0;
    if (i == 0) {
      *count = total;
      if (total > capacity && !allows_overflow) {
        faults.report({kernel::FaultKind::kListOverflow, 0, total, capacity});
      }
    }
  }
};

// An item is a place in the cell list.
struct FillPairs {
  spatial::CellList cells;
  const int64_t* indptr;
  int64_t* keys;
  int* targets;

  OFFGRID_KERNEL_FN void operator()(int64_t place, const kernel::FaultSink& /*faults*/) const {
    const int centre = cells.sorted[place].row;
    const int64_t begin = indptr[centre];
    const int64_t end = indptr[centre + 1];
    if (begin == end) {
      return;
    }
    int64_t edge = begin;
    cells.for_each_neighbour(
        static_cast<int>(place), [&](int first, uint32_t hits, const int (&image)[3]) {
          for (; hits != 0 && edge < end; hits &= hits - 1, ++edge) {
            keys[edge] = PairKey::of(cells.sorted[first + kernel::lowest_bit(hits)].row, image);
            targets[edge] = centre;
          }
        });
    if (end - begin > kMaxRankedRow) {
      kernel::heap_sort(keys + begin, end - begin);
    }
  }
};

// An item is a key, or a spare edge. It uses no pack, but ForEachPack compiles it for AVX2 too.
struct RankPairs {
  spatial::CellList cells;
  int64_t atoms;
  int64_t capacity;
  const int64_t* indptr;
  const int64_t* keys;
  int* targets;
  int* sources;
  int64_t* edge_index;
  int* shifts;

  template <class W>
  OFFGRID_KERNEL_FN void apply(int64_t item) const {
    int64_t edge = item;
    int centre = 0;
    int neighbour = 0;
    int shift[3]{};
    if (item < indptr[atoms]) {
      centre = targets[item];
      const int64_t key = keys[item];
      if (const int64_t begin = indptr[centre], end = indptr[centre + 1];
          end - begin <= kMaxRankedRow) {
        edge = begin + rank_of(key, keys + begin, static_cast<int>(end - begin));
      }
      int image[3];
      neighbour = PairKey::split(key, image);
      cells.shift_of(centre, neighbour, image, shift);
    } else {
      targets[item] = 0;
    }
    sources[edge] = neighbour;
    edge_index[edge] = neighbour;
    edge_index[capacity + edge] = centre;
    for (int a = 0; a < 3; ++a) {
      shifts[3 * edge + a] = shift[a];
    }
  }

 private:
  // In steps of four, which the CPU's compiler makes one comparison.
  static OFFGRID_KERNEL_FN int64_t rank_of(int64_t key, const int64_t* row, int size) {
    int64_t below[4]{};
    int i = 0;
    for (; i + 4 <= size; i += 4) {
      for (int lane = 0; lane < 4; ++lane) {
        below[lane] += row[i + lane] < key ? 1 : 0;
      }
    }
    int64_t rank = (below[0] + below[1]) + (below[2] + below[3]);
    for (; i < size; ++i) {
      rank += row[i] < key ? 1 : 0;
    }
    return rank;
  }
};

// An item is a place in the order by source. Row j has as many edges from i as row i has from j.
struct ReversePairs {
  int64_t atoms;
  const int64_t* indptr;
  const int* targets;
  const int* sources;
  int* order;

  OFFGRID_KERNEL_FN void operator()(int64_t place, const kernel::FaultSink& /*faults*/) const {
    int64_t edge = place;
    if (const int64_t used = indptr[atoms]; place < used) {
      const int j = targets[place];
      const int i = sources[place];
      const bool repeats = place > indptr[j] && sources[place - 1] == i;
      // The minimum keeps the place in range if the positions changed between the passes.
      edge = kernel::min(first_edge(j, i) + (repeats ? place - first_edge(i, j) : 0), used - 1);
    }
    order[place] = static_cast<int>(edge);
  }

 private:
  // The lower bound of `source` in the target's row.
  [[nodiscard]] OFFGRID_KERNEL_FN int64_t first_edge(int source, int target) const {
    int64_t low = indptr[target];
    for (int64_t size = indptr[target + 1] - low; size > 1; size -= size / 2) {
      low += sources[low + size / 2 - 1] < source ? size / 2 : 0;
    }
    return low;
  }
};

}  // namespace offgrid::graph
