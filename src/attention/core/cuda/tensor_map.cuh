// An operand as TMA addresses it.
#pragma once

#include "attention/core/kernels.h"
#include "core/kernel/cuda/tma.cuh"

namespace offgrid::attention {

// Of an operand's axes after its features.
struct MapAxis {
  int64_t size;
  int64_t stride;
  int extent;  // of a box
};

// Returns false if TMA cannot address the operand.
template <int kAxes>
bool describe_operand(CUtensorMap& map, const Tokens& operand, int head_dim,
                      const MapAxis (&axes)[kAxes]) {
  cuuint64_t sizes[kAxes + 1]{static_cast<cuuint64_t>(head_dim)};
  cuuint64_t bytes[kAxes]{};
  int extents[kAxes]{};
  for (int a = 0; a < kAxes; ++a) {
    sizes[a + 1] = axes[a].size;
    bytes[a] = axes[a].size > 1 ? 2 * axes[a].stride : kernel::cuda::kAccessBytes;
    extents[a] = axes[a].extent;
    // TMA is not promised to broadcast.
    if (bytes[a] == 0 || axes[a].size > INT32_MAX) {
      return false;
    }
  }
  return kernel::cuda::encode_tensor_map(map, operand.data, sizes, bytes, extents);
}

}  // namespace offgrid::attention
