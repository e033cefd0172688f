// The edge cases of sampling and searching, written once for both devices.
#pragma once

#include <cstdint>

#include "points/kernels.h"
#include "spatial/geometry.h"

namespace offgrid::points {

using spatial::kMaxRows;
using spatial::squared_distance;

// Reports a bad count, and returns one that is safe to add up.
OFFGRID_KERNEL_FN int64_t checked_count(const CountList& list, int cloud,
                                        kernel::FaultSink faults) {
  constexpr int64_t kCeiling = 2 * kMaxRows;
  const int64_t count = list.counts[cloud];
  if (count < 0) {
    faults.op = list.subject;
    faults.report({kernel::FaultKind::kNegativeCount, cloud, count, 0});
  }
  return kernel::clamp<int64_t>(count, 0, kCeiling);
}

// Writes the offset after `cloud`, given the sum of the counts so far.
OFFGRID_KERNEL_FN void write_offset(const CountList& list, int cloud, int clouds, int64_t total,
                                    kernel::FaultSink faults) {
  const bool is_last = cloud + 1 == clouds;
  if (is_last && total != list.rows) {
    faults.op = list.subject;
    faults.report({kernel::FaultKind::kWrongTotal, 0, total, list.rows});
  }
  list.offsets[cloud + 1] = is_last || total > list.rows ? list.rows : static_cast<int>(total);
}

// One cloud's share of farthest point sampling.
struct SampleJob {
  Span points;
  int slots;
  int picks;  // distinct ones; the slots after them repeat the first
  int start;  // a row of the stack
  int origin;
  int* out;
  bool skips_holes;

  OFFGRID_KERNEL_FN SampleJob(const SampleParams& params, int cloud,
                              const kernel::FaultSink& faults)
      : points(params.points.span(cloud)),
        slots(params.picks.span(cloud).size()),
        picks(kernel::min(slots, points.size())),
        start(points.begin),
        origin(params.counts_from_stack ? 0 : points.begin),
        out(params.out + params.picks.span(cloud).begin),
        skips_holes(params.skips_holes) {
    const int64_t given = params.start ? params.start[cloud] : 0;
    if (kernel::in_range(given, points.size())) {
      start += static_cast<int>(given);
    } else if (picks > 0) {
      faults.report({kernel::FaultKind::kStartOutsideCloud, cloud, given, points.size()});
    } else if (slots > 0) {
      faults.report({kernel::FaultKind::kEmptyCloud, cloud, slots, 0});
    }
  }

  OFFGRID_KERNEL_FN void write(int slot, int row) const { out[slot] = row - origin; }

  // A hole is no centre, so the first pick moves on to the next finite point, round the cloud. This
  // is the number of steps to one of those that `lane` tries, or the cloud's size if it finds none.
  template <class T>
  OFFGRID_KERNEL_FN int steps_to_finite(const Xyz<T>* xyz, int lane, int lanes) const {
    int steps = lane;
    while (steps < points.size() && !xyz[row_after(steps)].is_finite()) {
      steps += lanes;
    }
    return kernel::min(steps, points.size());
  }

  [[nodiscard]] OFFGRID_KERNEL_FN int row_after(int steps) const {
    return steps < points.end - start ? start + steps : start + (steps - points.size());
  }

  // Once all picks are written. Holes can only be the last ones.
  template <class T>
  OFFGRID_KERNEL_FN void drop_holes(const Xyz<T>* xyz) const {
    for (int slot = picks - 1; skips_holes && slot > 0 && !xyz[origin + out[slot]].is_finite();
         --slot) {
      write(slot, start);
    }
  }

  // Several threads can share this, each from its own `lane`.
  OFFGRID_KERNEL_FN void write_spare_slots(int lane, int lanes) const {
    for (int slot = picks + lane; slot < slots; slot += lanes) {
      out[slot] = picks > 0 ? start - origin : -1;
    }
  }
};

template <class T>
struct Shell {
  T outer;
  T inner;

  explicit Shell(const BallParams& params)
      : outer(static_cast<T>(params.radius) * static_cast<T>(params.radius)),
        inner(static_cast<T>(params.min_radius) * static_cast<T>(params.min_radius)) {}

  [[nodiscard]] OFFGRID_KERNEL_FN bool holds(T squared) const {
    return squared < outer && (squared >= inner || squared == 0);
  }
};

// Ends a ball that has `hits` slots filled, the first with `first`.
OFFGRID_KERNEL_FN void finish_ball(const BallParams& params, int centre, int hits, int first,
                                   int lane, int lanes) {
  int* slots = params.search.index + int64_t{centre} * params.search.slots;
  for (int slot = hits + lane; slot < params.search.slots; slot += lanes) {
    slots[slot] = hits > 0 ? first : params.empty_index;
  }
  if (lane == 0) {
    params.count[centre] = hits;
    params.empty[centre] = hits == 0;
  }
}

// An infinite distance marks a spare slot.
template <class T>
OFFGRID_KERNEL_FN void write_neighbour(const NearestParams& params, int centre, int slot,
                                       Span cloud, T squared, int row) {
  const int64_t position = int64_t{centre} * params.search.slots + slot;
  row = std::isfinite(squared) ? row : cloud.begin;
  const int origin = params.counts_from_stack ? 0 : cloud.begin;
  params.search.index[position] = cloud.size() > 0 ? row - origin : -1;
  static_cast<T*>(params.distance)[position] = params.takes_root ? std::sqrt(squared) : squared;
}

}  // namespace offgrid::points
