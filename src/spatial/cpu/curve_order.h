// Orders the points of one cloud along a Hilbert curve.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "spatial/cpu/vec8.h"

namespace offgrid::spatial::cpu {

// A cell of the curve that holds many points is sorted again along a curve of its own, so the order
// is fine at every scale. Equal points stay in order of row. Sorting again reuses the memory.
template <class T>
class CurveOrder {
 public:
  // `xyz` must not be empty.
  void sort(std::span<const Xyz<T>> xyz);

  [[nodiscard]] int row(int position) const { return static_cast<int>(pairs_[position]); }

 private:
  // The cube that a curve fills.
  struct Frame {
    Xyz<T> corner;
    T side;
  };

  [[nodiscard]] Frame frame_of_cloud() const;
  [[nodiscard]] Frame frame_of_cell(std::span<const uint64_t> cell) const;
  void sort_part(std::span<uint64_t> part, const Frame& frame, int depth);
  void write_keys(std::span<uint64_t> part, const Frame& frame, int bits) const;
  void sort_by_key(std::span<uint64_t> part, int bits);

  std::span<const Xyz<T>> xyz_;
  std::vector<uint64_t> pairs_;  // a key above a row
  std::vector<uint64_t> spare_;
};

}  // namespace offgrid::spatial::cpu
