// PointNeXt (Qian et al., 2022) for segmentation, under openpoints' parameter names.
#pragma once

#include <cstdint>
#include <ostream>
#include <vector>

#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

namespace offgrid::models {

/// The defaults are PointNeXt-S for S3DIS.
struct PointNextConfig {
  static PointNextConfig xl(int64_t in_channels, int64_t num_classes);

  int64_t in_channels;
  int64_t num_classes;
  int64_t width = 32;  ///< of the first stage; each later one has twice that of the one before
  std::vector<int64_t> blocks{1, 1, 1, 1, 1};
  std::vector<int64_t> strides{1, 4, 4, 4, 4};  ///< 1, and then 2 or more
  int64_t sa_layers = 2;
  bool sa_use_res = true;
  double radius = 0.1;
  double radius_scaling = 2;
  int64_t nsample = 32;
  int64_t expansion = 4;
  bool global_max =
      false;  ///< openpoints' global_feat "max": the head sees each cloud's maximum too
  double dropout = 0.5;
};

class PointNextImpl : public torch::nn::Cloneable<PointNextImpl> {
 public:
  explicit PointNextImpl(PointNextConfig config_);

  /// `xyz` [B, N, 3] and `features` [B, in_channels, N] give [B, num_classes, N]. N is at least the
  /// product of the strides.
  at::Tensor forward(const at::Tensor& xyz, const at::Tensor& features);
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  PointNextConfig config;
};
TORCH_MODULE(PointNext);

}  // namespace offgrid::models
