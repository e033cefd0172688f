#include "offgrid/models/voxel_backbone.h"

#include "sparse_units.h"

namespace offgrid::models {

VoxelBackbone8xImpl::VoxelBackbone8xImpl(const VoxelBackbone8xConfig& config_) : config(config_) {
  VoxelBackbone8xImpl::reset();
}

void VoxelBackbone8xImpl::reset() {
  using nn::SparseConvOptions;
  const auto [nx, ny, nz] = config.grid_size;
  TORCH_CHECK(
      nx > 0 && ny > 0 && nz >= 24,
      "VoxelBackbone8x: its four strides need a grid at least 24 cells high, but grid_size is ",
      at::IntArrayRef(config.grid_size));
  nn::add_module(*this, "conv_input", sparse_unit<nn::SubMConv>({config.input_channels, 16, 3}));
  nn::add_module(*this, "conv1.0", sparse_unit<nn::SubMConv>({16, 16, 3}));
  const auto add_stage = [&](const std::string& name, int64_t in, int64_t out,
                             const ops::PerAxis& padding) {
    nn::add_module(
        *this, name + ".0",
        sparse_unit<nn::SparseConv>(SparseConvOptions(in, out, 3).stride(2).padding(padding)));
    nn::add_module(*this, name + ".1", sparse_unit<nn::SubMConv>({out, out, 3}));
    nn::add_module(*this, name + ".2", sparse_unit<nn::SubMConv>({out, out, 3}));
  };
  add_stage("conv2", 16, 32, 1);
  add_stage("conv3", 32, 64, 1);
  add_stage("conv4", 64, 64, {0, 1, 1});
  nn::add_module(
      *this, "conv_out",
      sparse_unit<nn::SparseConv>(SparseConvOptions(64, 128, {3, 1, 1}).stride({2, 1, 1})));
}

VoxelFeatures VoxelBackbone8xImpl::forward(const at::Tensor& features, const at::Tensor& indices,
                                           int64_t batch_size) {
  const auto [nx, ny, nz] = config.grid_size;
  const ops::Sites sites = ops::Sites::enqueue(indices, {nz + 1, ny, nx}, batch_size);
  ops::SparseTensor x =
      run_unit(*this, "conv1.0", run_unit(*this, "conv_input", {features, sites}));
  std::vector stages{x};
  for (const std::string name : {"conv2", "conv3", "conv4"}) {
    for (const char* unit : {".0", ".1", ".2"}) {
      x = run_unit(*this, name + unit, x);
    }
    stages.push_back(x);
  }
  return {.encoded = run_unit(*this, "conv_out", x), .stages = stages};
}

void VoxelBackbone8xImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::models::VoxelBackbone8x";
}

}  // namespace offgrid::models
