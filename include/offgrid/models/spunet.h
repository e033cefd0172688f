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

struct SpUNetConfig {
  int64_t in_channels;
  int64_t num_classes;
  int64_t base_channels = 32;
  /// These two have an entry for each stage on the way down, and then for each on the way up.
  std::vector<int64_t> channels{32, 64, 128, 256, 256, 128, 96, 96};
  std::vector<int64_t> layers{2, 3, 4, 6, 2, 2, 2, 2};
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
