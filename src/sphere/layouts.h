// psi, laid out for each device's kernel. The builders return CPU tensors.
#pragma once

#include <vector>

#include "sphere/filters.h"

namespace offgrid::sphere {

// For StencilParams: list_starts, taps and values.
std::vector<at::Tensor> tap_lists(const Stage& stage, at::ScalarType dtype);

// The CUDA kernels read aligned vec4s, which must not straddle the seam. So if rings are not whole
// vec4s, each goes on beyond both its ends for as far as psi reaches, and nothing wraps.
std::vector<RingSpan> source_rings(const Direction& direction);

// How a stage's strips, ordered by row, phase and filter, are dealt out to bands.
struct Banding {
  Banding(const Work& work, const Stage& stage, bool runs_on_wgmma);

  [[nodiscard]] int64_t first_strip(int64_t row) const { return row * row_pitch; }
  // The bands that hold some rows are those from the first row's `first_band`, up to this.
  [[nodiscard]] int64_t end_band(int64_t end_row) const {
    return kernel::ceil_div<int64_t>(first_strip(end_row), strips_per_band);
  }
  [[nodiscard]] int64_t first_band(int64_t row) const { return first_strip(row) / strips_per_band; }

  bool on_wgmma;
  int strips_per_band;
  int64_t strips_per_row;
  int64_t row_pitch;
};

// For ToeplitzParams: host_step_starts, step_starts, strips, vec4s and weights. Exact
// float32 weights come as Mma3xFp16 takes them.
std::vector<at::Tensor> toeplitz_bands(const Work& work, const Stage& stage,
                                       const Banding& banding);

}  // namespace offgrid::sphere
