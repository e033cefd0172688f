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
  /// PointNeXt-XL: twice the width, and 20 blocks in place of 5.
  static PointNextConfig xl(int64_t in_channels, int64_t num_classes);

  int64_t in_channels;  ///< the features of a point; xyz is not added to them
  int64_t num_classes;  ///< the logits of a point
  int64_t width = 32;   ///< of the first stage; each later one has twice that of the one before
  /// In each stage, the first block samples or is the stem, and the rest are nn::InvResMlp.
  std::vector<int64_t> blocks{1, 1, 1, 1, 1};
  std::vector<int64_t> strides{1, 4, 4, 4, 4};  ///< 1, and then 2 or more
  /// @{
  /// The `layers` and `use_res` of nn::PointNextSetAbstractionOptions.
  int64_t sa_layers = 2;
  bool sa_use_res = true;
  /// @}
  double radius = 0.1;        ///< of the first sampling's balls, in the unit of xyz
  double radius_scaling = 2;  ///< its factor from each stage to the next
  int64_t nsample = 32;       ///< the slots of a ball
  int64_t expansion = 4;      ///< as in nn::InvResMlpOptions
  /// openpoints' global_feat "max": the head sees each cloud's maximum too.
  bool global_max = false;
  double dropout = 0.5;  ///< in the head, in training
};

/// A U-Net on points, which gives each its logits.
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
