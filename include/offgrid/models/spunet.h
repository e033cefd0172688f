// Pointcept's sparse U-Net, under its parameter names. Its checkpoints put `module.backbone.`
// before them.
#pragma once

#include <cstdint>
#include <ostream>
#include <vector>

#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

#include "offgrid/ops/sparse_conv.h"

namespace offgrid::models {

/// The sizes of a SpUNet. The first two have no default, and the rest are the model for ScanNet.
struct SpUNetConfig {
  int64_t in_channels;         ///< the features of a site
  int64_t num_classes;         ///< the logits of a site
  int64_t base_channels = 32;  ///< after the first convolution, on the finest grid
  /// @{
  /// The channels and the residual blocks of each stage on the way down, and then of each on the
  /// way up. A stage halves or doubles the grid.
  std::vector<int64_t> channels{32, 64, 128, 256, 256, 128, 96, 96};
  std::vector<int64_t> layers{2, 3, 4, 6, 2, 2, 2, 2};
  /// @}
};

///     at::Tensor logits = SpUNet(SpUNetConfig{.in_channels = 6, .num_classes = 20})(x, indices);
class SpUNetImpl : public torch::nn::Cloneable<SpUNetImpl> {
 public:
  explicit SpUNetImpl(SpUNetConfig config_);

  /// `features` [V, in_channels] on the distinct sites `indices` [V, 4], which hold (b, x, y, z),
  /// give [V, num_classes].
  at::Tensor forward(const at::Tensor& features, const at::Tensor& indices);
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  SpUNetConfig config;
};
TORCH_MODULE(SpUNet);

}  // namespace offgrid::models
