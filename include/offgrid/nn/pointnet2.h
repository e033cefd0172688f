// The networks of the PointNet++ paper (Qi et al., 2017), with the widths of its released code.
// Features are optional, and have `in_channels` channels.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>

#include <torch/nn/modules/container/sequential.h>

#include "offgrid/nn/points.h"

namespace offgrid::nn {

/// For PointNet2Classifier.
struct PointNet2ClassifierOptions {
  explicit PointNet2ClassifierOptions(int64_t classes) : classes_(classes) {}

  /// The logits of a shape.
  TORCH_ARG(int64_t, classes);
  /// The features of a point besides xyz.
  TORCH_ARG(int64_t, in_channels) = 0;
  /// Group at three radii in each of the first two levels, in place of one.
  TORCH_ARG(bool, multi_scale) = false;
  /// 0.5 by default, or 0.6 with multi_scale.
  TORCH_ARG(std::optional<double>, dropout);
};

/// Gives [B, classes] logits for shapes that fill the unit ball. State: `levels.{0..2}.*`,
/// `head.*`.
///
///     at::Tensor logits = PointNet2Classifier(40)(xyz);
class PointNet2ClassifierImpl : public torch::nn::Cloneable<PointNet2ClassifierImpl> {
 public:
  /// With the default options.
  explicit PointNet2ClassifierImpl(int64_t classes)
      : PointNet2ClassifierImpl(PointNet2ClassifierOptions(classes)) {}
  explicit PointNet2ClassifierImpl(const PointNet2ClassifierOptions& options_);

  /// `xyz` is [B, N, 3], and `features` [B, in_channels, N].
  at::Tensor forward(const at::Tensor& xyz, const at::Tensor& features = {});
  /// For clouds of the sizes `xyz_cnt` [B]: `xyz` is [sum N, 3], and `features` [sum N,
  /// in_channels].
  at::Tensor forward_stacked(const at::Tensor& xyz, const at::Tensor& xyz_cnt,
                             const at::Tensor& features = {});
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  PointNet2ClassifierOptions options;
  ListOf<SetAbstraction> levels;        ///< to 512 centres, to 128, and to the whole shape
  torch::nn::Sequential head{nullptr};  ///< from 1024 features to the logits

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())})

 private:
  at::Tensor classify(const at::Tensor& centres, const at::Tensor& features);
};
TORCH_MODULE(PointNet2Classifier);

/// For PointNet2Segmenter.
struct PointNet2SegmenterOptions {
  explicit PointNet2SegmenterOptions(int64_t classes) : classes_(classes) {}

  /// The logits of a point.
  TORCH_ARG(int64_t, classes);
  /// The features of a point besides xyz.
  TORCH_ARG(int64_t, in_channels) = 0;
  /// In the head, in training.
  TORCH_ARG(double, dropout) = 0.5;
};

/// Gives each point of a scene its logits: [B, classes, N], or [sum N, classes] for a stack. Its
/// radii run from 0.1 to 0.8. State: `levels.{0..3}.*`, `ups.{0..3}.*` from fine to coarse, and
/// `head.*`.
///
///     at::Tensor logits = PointNet2Segmenter(13)->forward_stacked(xyz, xyz_cnt);
class PointNet2SegmenterImpl : public torch::nn::Cloneable<PointNet2SegmenterImpl> {
 public:
  /// With the default options.
  explicit PointNet2SegmenterImpl(int64_t classes)
      : PointNet2SegmenterImpl(PointNet2SegmenterOptions(classes)) {}
  explicit PointNet2SegmenterImpl(const PointNet2SegmenterOptions& options_);

  /// `xyz` is [B, N, 3], and `features` [B, in_channels, N].
  at::Tensor forward(const at::Tensor& xyz, const at::Tensor& features = {});
  /// For clouds of the sizes `xyz_cnt` [B]: `xyz` is [sum N, 3], and `features` [sum N,
  /// in_channels].
  at::Tensor forward_stacked(const at::Tensor& xyz, const at::Tensor& xyz_cnt,
                             const at::Tensor& features = {});
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  PointNet2SegmenterOptions options;
  ListOf<SetAbstraction> levels;        ///< to 1024, 256, 64 and 16 centres
  ListOf<FeaturePropagation> ups;       ///< each undoes the level of its number
  torch::nn::Sequential head{nullptr};  ///< from 128 features to the logits

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())})

 private:
  at::Tensor refine(const at::Tensor& centres, const at::Tensor& features);
};
TORCH_MODULE(PointNet2Segmenter);

}  // namespace offgrid::nn
