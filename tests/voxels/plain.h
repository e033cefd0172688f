// The voxel ops by their definitions, on the CPU.
#pragma once

#include <cstdint>
#include <vector>

#include "offgrid/ops/sparse_conv.h"

#include "support/testing.h"

namespace offgrid::test::plain {

// `count` distinct int32 sites in random order.
Tensor random_sites(int64_t count, int64_t batch, const std::vector<int64_t>& shape);

struct SparseMap {
  Tensor output_sites;
  Tensor neighbours;  // int64 [offsets, outputs], with -1 for none
};

SparseMap submanifold_map(const Tensor& indices, const ops::PerAxis& kernel_size,
                          const ops::PerAxis& dilation = 1);
SparseMap strided_map(const Tensor& indices, const std::vector<int64_t>& shape,
                      const ops::Window& window);
// [offsets, inputs]
Tensor inverse_neighbours(const Tensor& neighbours, int64_t inputs);

// These two are differentiable, and run in the dtype and on the device of `x`.
Tensor sparse_conv(const Tensor& x, const Tensor& weight, const Tensor& bias,
                   const Tensor& neighbours);
Tensor sparse_max_pool(const Tensor& x, const Tensor& neighbours);

}  // namespace offgrid::test::plain
