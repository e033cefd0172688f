// Sites as keys. A key is the site's number in raster order among all cells of the batch, so
// sorting keys sorts sites, and the cells along the last axis have consecutive keys.
#pragma once

#include <cstdint>

#include "core/kernel/dtype.h"

namespace offgrid::voxels {

// A grid of two dimensions has one cell along the first.
constexpr int kAxes = 3;

// Kernels number rows in 32 bits.
constexpr int64_t kMaxRows = INT32_MAX;

struct Site {
  int64_t cloud;
  int64_t cell[kAxes];
};

struct Grid {
  int64_t batch;
  int64_t size[kAxes];
  int dims;

  // At most 2^63. It is also the key of what has no site, which so sorts last.
  [[nodiscard]] OFFGRID_SHARED_FN uint64_t cells() const {
    return static_cast<uint64_t>(batch) * size[0] * size[1] * size[2];
  }

  [[nodiscard]] OFFGRID_SHARED_FN uint64_t key_of(const Site& site) const {
    auto key = static_cast<uint64_t>(site.cloud);
    for (int a = 0; a < kAxes; ++a) {
      key = key * size[a] + site.cell[a];
    }
    return key;
  }

  [[nodiscard]] OFFGRID_SHARED_FN Site site_of(uint64_t key) const {
    Site site{};
    for (int a = kAxes - 1; a >= 0; --a) {
      site.cell[a] = static_cast<int64_t>(key % size[a]);
      key /= size[a];
    }
    site.cloud = static_cast<int64_t>(key);
    return site;
  }
};

// One axis of a window.
struct WindowAxis {
  int size;
  int stride;
  int padding;
  int dilation;

  // What output `cell` reads through offset j.
  [[nodiscard]] OFFGRID_SHARED_FN int64_t input_of(int64_t cell, int j) const {
    return cell * stride - padding + int64_t{j} * dilation;
  }
  // The output that reads input `cell` through offset j, or a negative number.
  [[nodiscard]] OFFGRID_SHARED_FN int64_t output_of(int64_t cell, int j) const {
    const int64_t scaled = cell + padding - int64_t{j} * dilation;
    if (scaled < 0) {
      return -1;
    }
    // Cells and padding are below 2^31, and a GPU divides 32 bits far faster.
    const uint32_t output = static_cast<uint32_t>(scaled) / stride;
    return int64_t{output} * stride == scaled ? int64_t{output} : -1;
  }
};

struct WindowAxes {
  WindowAxis axes[kAxes];

  [[nodiscard]] OFFGRID_SHARED_FN int offsets() const {
    return axes[0].size * axes[1].size * axes[2].size;
  }
};

}  // namespace offgrid::voxels
