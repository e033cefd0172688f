// OpenPCDet's VoxelBackBone8x, the sparse part of SECOND and of many later detectors, under its
// parameter names. Its checkpoints put `backbone_3d.` before them.
#pragma once

#include <array>
#include <cstdint>
#include <ostream>
#include <vector>

#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

#include "offgrid/ops/sparse_conv.h"

namespace offgrid::models {

/// What a VoxelBackbone8x must know of the voxeliser before it.
struct VoxelBackbone8xConfig {
  int64_t input_channels;            ///< the features of a voxel
  std::array<int64_t, 3> grid_size;  ///< the cells along x, y and z
};

/// What a detector's heads read.
struct VoxelFeatures {
  ops::SparseTensor encoded;              ///< 128 channels, at a stride of 8, and of 16 along z
  std::vector<ops::SparseTensor> stages;  ///< at strides of 1, 2, 4 and 8
};

/// Four stages of sparse convolutions, each after the first on a grid of half the size.
class VoxelBackbone8xImpl : public torch::nn::Cloneable<VoxelBackbone8xImpl> {
 public:
  explicit VoxelBackbone8xImpl(const VoxelBackbone8xConfig& config_);

  /// `features` is [V, input_channels], and `indices` [V, 4] holds (b, z, y, x).
  VoxelFeatures forward(const at::Tensor& features, const at::Tensor& indices, int64_t batch_size);
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  VoxelBackbone8xConfig config;
};
TORCH_MODULE(VoxelBackbone8x);

}  // namespace offgrid::models
