// A convolution with BatchNorm, as the voxel networks chain them.
#pragma once

#include <torch/nn/modules/container/sequential.h>

#include "offgrid/nn/module_tree.h"
#include "offgrid/nn/sparse_conv.h"

namespace offgrid::models {

// The submodules `0` and `1`.
template <class Conv>
std::shared_ptr<torch::nn::Module> sparse_unit(
    nn::SparseConvOptions options, ops::Activation activation = ops::Activation::relu()) {
  return torch::nn::Sequential(Conv(options.bias(false)),
                               nn::SparseBatchNorm(options.out_channels(), activation))
      .ptr();
}

inline ops::SparseTensor run_unit(const torch::nn::Module& root, std::string_view path,
                                  const ops::SparseTensor& x) {
  return nn::module_at<torch::nn::Sequential>(root, path).forward<ops::SparseTensor>(x);
}

}  // namespace offgrid::models
