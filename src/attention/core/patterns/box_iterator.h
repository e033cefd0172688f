// The iterator for neighbourhoods. A work tile is a box of coordinates with one residue, and its
// steps are the boxes that cover its halo. The queries that see a key form a box too, so all passes
// iterate alike.
#pragma once

#include "attention/core/patterns/iterator.h"

namespace offgrid::attention {

template <bool kTransposed>
class BoxIterator : public IteratorBase {
 public:
  struct Row : Token {
    Interval sees[kMaxAxes];
  };

  OFFGRID_KERNEL_FN BoxIterator(const AttentionParams& params, const Tiling& tiling, int work)
      : IteratorBase(params, tiling, work) {
    int tile = place_.tile;
    OFFGRID_UNROLL
    for (int a = kMaxAxes - 1; a >= 0; --a) {
      const int along = tiling.tiles_along[a].remainder(tile);
      tile = tiling.tiles_along[a].quotient(tile);
      const int residue = tiling.residues[a].remainder(tile);
      tile = tiling.residues[a].quotient(tile);
      count_[a] = axis(a).count_of(residue);
      first_token_ += residue * axis(a).pitch;
      corner_[a] = along * tiling.resident_box.extent[a];
      const int last = kernel::min(corner_[a] + tiling.resident_box.extent[a], count_[a]) - 1;
      halo_[a] = corner_[a] <= last ? Interval{sees(a, corner_[a]).begin, sees(a, last).end}
                                    : Interval{0, 0};
    }
    seek(0, steps());
  }

  [[nodiscard]] OFFGRID_KERNEL_FN Row resident(int slot) const {
    Row row{{first_token_, place_.head}, {}};
    bool exists = slot < tiling_.rows;
    OFFGRID_UNROLL
    for (int a = 0; a < kMaxAxes; ++a) {
      const int coordinate = corner_[a] + tiling_.resident_box.coordinate(a, slot);
      exists = exists && coordinate < count_[a];
      row.index += exists ? tokens_along(a, coordinate) : 0;
      row.sees[a] = exists ? sees(a, coordinate) : Interval{0, 0};
    }
    row.index = exists ? row.index : -1;
    return row;
  }

  [[nodiscard]] OFFGRID_KERNEL_FN int steps() const {
    return steps_along(0) * steps_along(1) * steps_along(2) *
           (kTransposed ? tiling_.group.value : 1);
  }

  OFFGRID_KERNEL_FN void seek(int first, int count) {
    OFFGRID_UNROLL
    for (int a = kMaxAxes - 1; a >= 0; --a) {
      origin_[a] = halo_[a].begin;
      if (first > 0) {
        origin_[a] += first % steps_along(a) * tiling_.streamed_box.extent[a];
        first /= steps_along(a);
      }
    }
    origin_[kMaxAxes - 1] -= tiling_.streamed_box.extent[kMaxAxes - 1];
    head_ = kTransposed ? place_.head * tiling_.group.value + first
                        : tiling_.group.quotient(place_.head);
    remaining_ = count;
  }

  OFFGRID_KERNEL_FN bool next() {
    bool carries = true;
    OFFGRID_UNROLL
    for (int a = kMaxAxes - 1; a >= 0; --a) {
      origin_[a] += carries ? tiling_.streamed_box.extent[a] : 0;
      carries = origin_[a] >= halo_[a].end;
      origin_[a] = carries ? halo_[a].begin : origin_[a];
    }
    head_ += carries ? 1 : 0;
    return remaining_-- > 0;
  }

  [[nodiscard]] OFFGRID_KERNEL_FN Token streamed(int slot) const {
    int index = first_token_;
    bool exists = true;
    OFFGRID_UNROLL
    for (int a = 0; a < kMaxAxes; ++a) {
      const int coordinate = origin_[a] + tiling_.streamed_box.coordinate(a, slot);
      exists = exists && coordinate < halo_[a].end;
      index += exists ? tokens_along(a, coordinate) : 0;
    }
    return {exists ? index : -1, head_};
  }

  // These two are for a grid without dilation. TMA fills in zeros beyond the inner axes.
  [[nodiscard]] OFFGRID_KERNEL_FN Corner corner() const {
    return {origin_[2], origin_[1], sample() * axis(0).size + origin_[0]};
  }
  [[nodiscard]] OFFGRID_KERNEL_FN bool is_box() const {
    return origin_[0] + tiling_.streamed_box.extent[0] <= axis(0).size;
  }

  [[nodiscard]] OFFGRID_KERNEL_FN bool sees_all(const Row& row) const {
    bool holds = true;
    OFFGRID_UNROLL
    for (int a = 0; a < kMaxAxes; ++a) {
      holds = holds && row.sees[a].begin <= origin_[a] &&
              origin_[a] + tiling_.streamed_box.extent[a] <= row.sees[a].end;
    }
    return holds || !row.exists();
  }

  [[nodiscard]] OFFGRID_KERNEL_FN uint32_t visible(const Row& row, int word) const {
    uint32_t bits = ~0U;
    OFFGRID_UNROLL
    for (int a = 0; a < kMaxAxes; ++a) {
      bits &= tiling_.streamed_box.bits_from(
          a, {row.sees[a].begin - origin_[a], row.sees[a].end - origin_[a]}, word * kWordBits);
    }
    return bits;
  }

 private:
  [[nodiscard]] OFFGRID_KERNEL_FN const Axis& axis(int a) const {
    return params_.neighborhood.axes[a];
  }
  [[nodiscard]] OFFGRID_KERNEL_FN Interval sees(int a, int coordinate) const {
    return kTransposed ? axis(a).queries_of(coordinate, count_[a])
                       : axis(a).keys_of(coordinate, count_[a]);
  }
  [[nodiscard]] OFFGRID_KERNEL_FN int tokens_along(int a, int coordinate) const {
    return coordinate * axis(a).dilation * axis(a).pitch;
  }
  [[nodiscard]] OFFGRID_KERNEL_FN int steps_along(int a) const {
    const Box& box = tiling_.streamed_box;
    return box.by_extent[a].quotient(halo_[a].size() + box.extent[a] - 1);
  }

  int first_token_ = 0;     // of the residue
  int count_[kMaxAxes]{};   // its coordinates
  int corner_[kMaxAxes]{};  // of the resident box
  Interval halo_[kMaxAxes]{};
  int origin_[kMaxAxes]{};  // of the streamed box
  int head_ = 0;
  int remaining_ = 0;
};

}  // namespace offgrid::attention
