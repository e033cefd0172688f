// psi, laid out for each device's kernel. Both builders return CPU tensors.
#pragma once

#include <vector>

#include "sphere/filters.h"

namespace offgrid::sphere {

// For StencilParams: list_starts, taps and values.
std::vector<at::Tensor> tap_lists(const Stage& stage, at::ScalarType dtype);

// How a stage's strips, ordered by row, phase and filter, are dealt out to bands.
struct Banding {
  explicit Banding(const Stage& stage);

  // Where a row's strips begin. When expanding, each row begins a band.
  [[nodiscard]] int64_t first_strip(int64_t row) const { return row * row_pitch; }
  [[nodiscard]] int64_t bands_before(int64_t row) const {
    return kernel::ceil_div<int64_t>(first_strip(row), strips_per_band);
  }

  int strips_per_band;
  int64_t strips_per_row;
  int64_t row_pitch;
};

// For ToeplitzParams: host_step_starts, step_starts, strips, vec4s and weights. With `splits`,
// float32 weights come as Mma3xFp16 takes them.
std::vector<at::Tensor> toeplitz_bands(const Stage& stage, at::ScalarType dtype, bool splits);

}  // namespace offgrid::sphere
