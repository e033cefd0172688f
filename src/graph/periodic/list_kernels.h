// From a cell list to a sorted neighbour list and its plan.
//
// Rows are counted, summed up, filled with keys and sorted.
// The list holds each edge's reverse, so a binary search gives the order by source with no sort.
#pragma once

#include <cstdint>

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
  static OFFGRID_KERNEL_FN int neighbour(int64_t key) {
    return static_cast<int>(static_cast<uint64_t>(key) / kBase / kBase / kBase);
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

struct CountPairsParams {
  spatial::CellList cells;
  int64_t atoms;
  int64_t* degrees;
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

// Everything but the offsets, which it reads.
struct FillListParams {
  spatial::CellList cells;
  int64_t atoms;
  int64_t capacity;
  const int64_t* indptr;
  int* targets;
  int* sources;
  int* order;
  int64_t* edge_index;
  int* shifts;

  // All but the edge's target, which whoever fills the row writes.
  OFFGRID_KERNEL_FN void write(int64_t edge, int centre, int64_t key) const {
    int image[3];
    // The clamp matters only if the positions changed between the passes.
    const int neighbour = kernel::clamp(PairKey::split(key, image), 0, static_cast<int>(atoms) - 1);
    int shift[3];
    cells.shift_of(centre, neighbour, image, shift);
    write(edge, centre, neighbour, shift);
  }

  OFFGRID_KERNEL_FN void write_spare(int64_t edge) const {
    targets[edge] = 0;
    write(edge, 0, 0, {0, 0, 0});
  }

  OFFGRID_KERNEL_FN void write(int64_t edge, int centre, int neighbour,
                               const int (&shift)[3]) const {
    sources[edge] = neighbour;
    edge_index[edge] = neighbour;
    edge_index[capacity + edge] = centre;
    for (int a = 0; a < 3; ++a) {
      shifts[3 * edge + a] = shift[a];
    }
  }

  [[nodiscard]] OFFGRID_SHARED_FN ReversePairs reversal() const {
    return {atoms, indptr, targets, sources, order};
  }
};

void run(const CountPairsParams& params, const kernel::CpuContext& context);
void run(const CountPairsParams& params, const kernel::CudaContext& context);
void run(const FillListParams& params, const kernel::CpuContext& context);
void run(const FillListParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::graph
