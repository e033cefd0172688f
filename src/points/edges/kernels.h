// Kernels that turn searches into edge lists, and the search in more than three dimensions.
#pragma once

#include <cstdint>

#include "core/kernel/dtype.h"
#include "core/kernel/for_each.h"
#include "core/kernel/heap.h"
#include "spatial/clouds.h"

namespace offgrid::points {

template <class T>
struct Candidate {
  T distance;
  int row;

  OFFGRID_KERNEL_FN bool operator<(const Candidate& other) const {
    return distance < other.distance || (distance == other.distance && row < other.row);
  }
};

// The rows that each centre searches. A bad batch vector has been reported, and is not followed out
// of bounds.
struct CentreSets {
  kernel::IndexView batch;  // of the centres; null for one set
  const int64_t* indptr;    // of the points
  int64_t sets;
  int64_t rows;

  [[nodiscard]] OFFGRID_KERNEL_FN spatial::Span of(int64_t centre) const {
    if (!batch) {
      return {0, static_cast<int>(rows)};
    }
    const auto set = kernel::clamp<int64_t>(batch[centre], 0, sets - 1);
    const auto begin = kernel::clamp<int64_t>(indptr[set], 0, rows);
    return {static_cast<int>(begin), static_cast<int>(kernel::clamp(indptr[set + 1], begin, rows))};
  }
};

// An exhaustive search. An item is a centre, which measures kPacks packs of its set's points at
// once. It sums squared differences, since x^2 + y^2 - 2xy loses points far from the origin.
template <class T>
struct ScanSet {
  static constexpr int kPacks = 4;
  static constexpr int kStep = kPacks * kernel::kPackLanes;

  int64_t dimensions;
  int slots;
  bool is_nearest;   // else it keeps the first points within the radius
  T squared_radius;  // infinite for the nearest
  const T* points;   // [rows / kStep, dimensions, kStep]
  const T* centres;  // [centres, dimensions]
  CentreSets sets;
  Candidate<T>* kept;  // workspace, [centres, slots]
  int* index;          // [centres, slots]
  int* count;

  template <class W>
  OFFGRID_KERNEL_FN void apply(int64_t centre) const {
    const spatial::Span set = sets.of(centre);
    const int64_t begin = set.begin;
    const int64_t end = set.end;
    Candidate<T>* const best = kept + centre * slots;
    int found = 0;
    T bound = squared_radius;
    for (int64_t first = begin - begin % kStep; first < end && (is_nearest || found < slots);
         first += kStep) {
      typename W::template Pack<T> sums[kPacks]{};
      for (int64_t d = 0; d < dimensions; ++d) {
        const auto own = W::template splat<T>(centres[centre * dimensions + d]);
        const T* const column = points + (first * dimensions + d * kStep);
        OFFGRID_UNROLL_ALL
        for (int i = 0; i < kPacks; ++i) {
          const auto gap = W::template load<T>(column + i * W::kLanes) - own;
          sums[i] = sums[i] + gap * gap;
        }
      }
      int64_t row = first;
      OFFGRID_UNROLL_ALL
      for (const auto& pack : sums) {
        // `each` visits the lanes in order, and so the rows.
        W::each(pack, [&](T distance) {
          if (distance < bound && row >= begin && row < end) {
            bound = keep({distance, static_cast<int>(row)}, best, found);
          }
          ++row;
          return distance;
        });
      }
    }
    if (is_nearest) {
      kernel::heap_sort(best, found);
    }
    for (int slot = 0; slot < slots; ++slot) {
      index[centre * slots + slot] = slot < found ? best[slot].row : 0;
    }
    count[centre] = found;
  }

 private:
  // Returns the distance that a later point must beat, which is 0 once a radius search is full. A
  // full row of the nearest is a heap.
  OFFGRID_KERNEL_FN T keep(Candidate<T> candidate, Candidate<T>* best, int& found) const {
    if (found == slots) {
      kernel::sift_down(best, slots, 0, candidate);
      return best[0].distance;
    }
    best[found++] = candidate;
    if (found < slots || !is_nearest) {
      return found < slots ? squared_radius : 0;
    }
    kernel::make_heap(best, slots);
    return best[0].distance;
  }
};

// The nearest on CUDA, where warps do better than threads. It needs no workspace, and makes
// `scan.points` itself.
template <class T>
struct ScanNearestParams {
  ScanSet<T> scan;
  const T* points;  // [rows, dimensions]
  int64_t centres;
};

template <class T>
void run(const ScanNearestParams<T>& params, const kernel::CudaContext& context);

// A search's results for some of the centres.
struct SlotRows {
  int64_t slots;
  const int* index;        // [rows, slots]
  const int* count;        // [rows]: the slots in use
  const int64_t* centres;  // [rows], or null if row i is centre i
  CentreSets origins;      // `index` counts from the first rows of these
  bool drops_loops;
  bool is_by_index;  // else by distance

  [[nodiscard]] OFFGRID_KERNEL_FN int64_t centre(int64_t row) const {
    return centres != nullptr ? centres[row] : row;
  }
  [[nodiscard]] OFFGRID_KERNEL_FN int64_t origin(int64_t row) const {
    return origins.of(centre(row)).begin;
  }
};

// An item is a row. It finds the slot of its loop, which is past the last if there is none to drop.
struct CountSlotEdges {
  SlotRows rows;
  int64_t most;
  int* loop_slots;   // [rows]
  int64_t* degrees;  // [all centres]

  OFFGRID_KERNEL_FN void operator()(int64_t row, const kernel::FaultSink& /*faults*/) const {
    const int count = rows.count[row];
    const int* const index = rows.index + row * rows.slots;
    const int64_t own = rows.centre(row) - rows.origin(row);
    int loop = rows.drops_loops ? 0 : count;
    for (int size = count - loop; rows.is_by_index && size > 1; size -= size / 2) {
      loop += index[loop + size / 2] <= own ? size / 2 : 0;
    }
    while (loop < count && index[loop] != own) {
      ++loop;
    }
    loop_slots[row] = loop;
    degrees[rows.centre(row)] = kernel::min<int64_t>(loop < count ? count - 1 : count, most);
  }
};

// An item is one of 2^lane_bits lanes, which share out a row's slots.
struct WriteSlotEdges {
  SlotRows rows;
  int lane_bits;
  const int* loop_slots;
  const int64_t* ends;  // [all centres]: the running sum of the degrees
  int64_t* centres;
  int64_t* neighbours;

  OFFGRID_KERNEL_FN void operator()(int64_t item, const kernel::FaultSink& /*faults*/) const {
    const int64_t row = item >> lane_bits;
    const int64_t centre = rows.centre(row);
    const int64_t first = centre > 0 ? ends[centre - 1] : 0;
    const int64_t origin = rows.origin(row);
    const int loop = loop_slots[row];
    const int count = rows.count[row];
    const auto degree =
        kernel::min<int64_t>(loop < count ? count - 1 : count, ends[centre] - first);
    for (int64_t i = item - (row << lane_bits); i < degree; i += 1 << lane_bits) {
      centres[first + i] = centre;
      neighbours[first + i] = origin + rows.index[row * rows.slots + (i < loop ? i : i + 1)];
    }
  }
};

}  // namespace offgrid::points
