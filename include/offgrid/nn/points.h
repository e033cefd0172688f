// PointNet++'s layers, under OpenPCDet's parameter names. Layouts are those of ops/points.h:
// `forward` takes a batch, and `forward_stacked` a stack. Pass {} for an absent tensor.
//
// A cloud may have holes, which are points that are not finite. No layer reads their coordinates or
// their features, or samples one as a centre, unless its cloud has nothing else.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <tuple>
#include <utility>
#include <vector>

#include <torch/arg.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/common.h>
#include <torch/nn/modules/container/any_value.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/pimpl.h>

#include "offgrid/nn/batch_norm.h"
#include "offgrid/nn/list_of.h"
#include "offgrid/ops/point_mlp.h"

namespace offgrid::nn {

/// For QueryAndGroup.
struct QueryAndGroupOptions {
  QueryAndGroupOptions(double radius, int64_t nsample) : radius_(radius), nsample_(nsample) {}

  /// @{
  /// A ball's radius, in the unit of xyz, and its slots, S.
  TORCH_ARG(double, radius);
  TORCH_ARG(int64_t, nsample);
  /// @}
  /// As in ops::BallOptions.
  TORCH_ARG(double, min_radius) = 0;
  /// Takes the nsample nearest points, however far, in place of a ball.
  TORCH_ARG(bool, use_knn) = false;
  /// Put the offsets before the features. Without it, there must be features.
  TORCH_ARG(bool, use_xyz) = true;
  /// Divides the offsets by the radius, with `use_knn` too.
  TORCH_ARG(bool, normalize_xyz) = false;
  /// In a batch, an empty ball gives zeros, as it does in a stack, and not point 0.
  TORCH_ARG(bool, zero_empty) = false;
};

/// Groups each centre's neighbours as the channels [xyz - centre, features].
///
///     at::Tensor grouped = QueryAndGroup(0.2, 32)(xyz, new_xyz, features);  // [B, 3 + C, M, S]
class QueryAndGroupImpl : public torch::nn::Cloneable<QueryAndGroupImpl> {
 public:
  /// With the default options.
  QueryAndGroupImpl(double radius, int64_t nsample)
      : QueryAndGroupImpl(QueryAndGroupOptions(radius, nsample)) {}
  explicit QueryAndGroupImpl(const QueryAndGroupOptions& options_);

  /// The points `xyz` [B, N, 3], with `features` [B, C, N], around the centres `new_xyz` [B, M, 3].
  at::Tensor forward(const at::Tensor& xyz, const at::Tensor& new_xyz,
                     const at::Tensor& features = {});
  /// [sum M, 3 + C, S], and the indices [sum M, S], which are 0 in an empty ball.
  std::tuple<at::Tensor, at::Tensor> forward_stacked(const at::Tensor& xyz,
                                                     const at::Tensor& xyz_cnt,
                                                     const at::Tensor& new_xyz,
                                                     const at::Tensor& new_cnt,
                                                     const at::Tensor& features = {});

  /// The indices alone, counted from each cloud, with -1 for a slot that groups to zeros. So does
  /// a spare slot that names a hole, or belongs to one.
  [[nodiscard]] at::Tensor query(const at::Tensor& xyz, const at::Tensor& new_xyz) const;
  /// The same for a stack: [sum M, S].
  [[nodiscard]] at::Tensor query_stacked(const at::Tensor& xyz, const at::Tensor& xyz_cnt,
                                         const at::Tensor& new_xyz,
                                         const at::Tensor& new_cnt) const;

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  QueryAndGroupOptions options;

 protected:
  FORWARD_HAS_DEFAULT_ARGS({2, torch::nn::AnyValue(at::Tensor())})
};
TORCH_MODULE(QueryAndGroup);

/// Makes each cloud of a batch one group: [B, 3 + C, 1, N], with the channels [xyz, features]. As
/// in a ball, the finite points come first, and spare slots repeat the first of them.
class GroupAllImpl : public torch::nn::Cloneable<GroupAllImpl> {
 public:
  /// Without `use_xyz_`, the result has only the features' channels.
  explicit GroupAllImpl(bool use_xyz_ = true) : use_xyz(use_xyz_) {}

  /// `xyz` is [B, N, 3], and `features` [B, C, N].
  at::Tensor forward(const at::Tensor& xyz, const at::Tensor& features = {});
  /// The same values as [B, N, 3 + C].
  [[nodiscard]] at::Tensor rows(const at::Tensor& xyz, const at::Tensor& features = {}) const;
  void reset() override {}
  void pretty_print(std::ostream& stream) const override;

  bool use_xyz;  ///< whether xyz makes the first three channels

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())})
};
TORCH_MODULE(GroupAll);

/// For SharedMlp and FeaturePropagation.
struct SharedMlpOptions {
  explicit SharedMlpOptions(std::vector<int64_t> widths) : widths_(std::move(widths)) {}

  /// The input's channels, then each layer's.
  TORCH_ARG(std::vector<int64_t>, widths);
  /// Without BatchNorm, the convolutions have a bias.
  TORCH_ARG(bool, bn) = true;
  /// Weights start as N(0, 2 / in), and not as U(-1, 1) / sqrt(in).
  TORCH_ARG(bool, he_init) = false;
  /// One for each layer. By default, all are ReLU.
  TORCH_ARG(std::vector<ops::Activation>, activations);
  /// Weights are [out, in, 1], as in a Conv1d, and not [out, in, 1, 1].
  TORCH_ARG(bool, conv1d) = false;
};

/// Layers of a 1x1 convolution, BatchNorm and an activation. Layer k is the submodules `3k` and
/// `3k+1`, or `2k` without BatchNorm. They only hold state: their own `forward` is not called.
// NOLINTNEXTLINE(misc-multiple-inheritance): the second base only holds the sum
class SharedMlpImpl : public torch::nn::Cloneable<SharedMlpImpl>, public SharesStatistics {
 public:
  explicit SharedMlpImpl(SharedMlpOptions options_);

  /// [B, in, ..] gives [B, out, ..].
  at::Tensor forward(const at::Tensor& x);

  /// Calls run(layers) for one of the functions of ops/point_mlp.h, and counts the batch.
  at::Tensor with_layers(c10::function_ref<at::Tensor(ops::MlpLayers)> run);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  SharedMlpOptions options;
  std::vector<torch::nn::Conv2d> convolutions;  ///< one for each layer
  std::vector<torch::nn::BatchNorm2d> norms;    ///< likewise, or none without `bn`
};
TORCH_MODULE(SharedMlp);

/// For SetAbstraction.
struct SetAbstractionOptions {
  /// One size of ball, with its MLP.
  struct Scale {
    double radius;    ///< in the unit of xyz
    int64_t nsample;  ///< the slots of a ball
    /// The features' channels, not counting xyz, then each layer's.
    std::vector<int64_t> mlp;
  };

  SetAbstractionOptions(int64_t npoint, std::vector<Scale> scales)
      : npoint_(npoint), scales_(std::move(scales)) {}

  /// For a layer that is given its centres, as OpenPCDet's stack layer is, and starts like it.
  static SetAbstractionOptions stacked(std::vector<Scale> scales) {
    return SetAbstractionOptions(0, std::move(scales)).he_init(true);
  }
  /// For a layer that pools each whole cloud.
  static SetAbstractionOptions global(std::vector<int64_t> mlp) {
    return SetAbstractionOptions(0, {{0, 0, std::move(mlp)}}).group_all(true);
  }

  /// The centres to sample if none are given.
  TORCH_ARG(int64_t, npoint);
  /// One or more. Their results are joined in this order.
  TORCH_ARG(std::vector<Scale>, scales);
  /// Make each cloud one group, with no centres or balls.
  TORCH_ARG(bool, group_all) = false;
  /// How a ball's slots become one.
  TORCH_ARG(ops::SlotPool, pool) = ops::SlotPool::kMax;
  /// @{
  /// As in QueryAndGroupOptions.
  TORCH_ARG(bool, use_xyz) = true;
  TORCH_ARG(bool, use_knn) = false;
  TORCH_ARG(bool, normalize_xyz) = false;
  TORCH_ARG(bool, zero_empty) = false;
  /// @}
  /// @{
  /// As in SharedMlpOptions.
  TORCH_ARG(bool, bn) = true;
  TORCH_ARG(bool, he_init) = false;
  /// @}
};

/// At each scale, groups the centres' neighbours, runs a shared MLP on them and pools; then joins
/// the scales' channels. It runs on ops::grouped_mlp. State: `mlps.{scale}.*`.
///
///     SetAbstraction layer(SetAbstractionOptions(512, {{0.2, 32, {0, 64, 64, 128}}}));
///     auto [centres, y] = layer(xyz);  // [B, 512, 3] and [B, 128, 512]
class SetAbstractionImpl : public torch::nn::Cloneable<SetAbstractionImpl> {
 public:
  explicit SetAbstractionImpl(SetAbstractionOptions options_);

  /// The centres and [B, out, M]. With `group_all` there are no centres, and M is 1.
  std::tuple<at::Tensor, at::Tensor> forward(const at::Tensor& xyz, const at::Tensor& features = {},
                                             const at::Tensor& new_xyz = {});
  /// The centres and [sum M, out]. Without `new_xyz` and `new_cnt`, each cloud gets npoint centres.
  std::tuple<at::Tensor, at::Tensor> forward_stacked(const at::Tensor& xyz,
                                                     const at::Tensor& xyz_cnt,
                                                     const at::Tensor& new_xyz = {},
                                                     const at::Tensor& new_cnt = {},
                                                     const at::Tensor& features = {});

  /// The sum of the scales' last widths.
  [[nodiscard]] int64_t out_channels() const;
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  SetAbstractionOptions options;
  ListOf<QueryAndGroup> groupers;  ///< one for each scale, or none with `group_all`
  ListOf<SharedMlp> mlps;          ///< one for each scale

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())},
                           {2, torch::nn::AnyValue(at::Tensor())})
};
TORCH_MODULE(SetAbstraction);

/// Carries features from known points to unknown ones, weighting the three nearest by inverse
/// distance, and runs a shared MLP on [interpolated, the unknown points' own features]. It runs on
/// ops::interpolated_mlp, and gives coordinates no gradient. State: `mlp.*`.
///
///     FeaturePropagation up(SharedMlpOptions({128 + 6, 128, 128}));
///     at::Tensor y = up(xyz, centres, features, centre_features);  // [B, 128, N]
class FeaturePropagationImpl : public torch::nn::Cloneable<FeaturePropagationImpl> {
 public:
  explicit FeaturePropagationImpl(SharedMlpOptions options_);

  /// `unknown_features` are optional. Without `known`, [B, C, 1] features go to every point.
  at::Tensor forward(const at::Tensor& unknown, const at::Tensor& known,
                     const at::Tensor& unknown_features, const at::Tensor& known_features);
  /// A cloud with no known points interpolates zeros.
  at::Tensor forward_stacked(const at::Tensor& unknown, const at::Tensor& unknown_cnt,
                             const at::Tensor& known, const at::Tensor& known_cnt,
                             const at::Tensor& unknown_features, const at::Tensor& known_features);
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  SharedMlpOptions options;
  SharedMlp mlp{nullptr};  ///< its first width is that of both kinds of features together
};
TORCH_MODULE(FeaturePropagation);

}  // namespace offgrid::nn
