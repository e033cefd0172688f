// PointNeXt's layers (Qian et al., 2022), under openpoints' parameter names. Points are [B, N, 3]
// and features [B, C, N]. Grouping is a ball query, whose offsets are divided by the radius.
#pragma once

#include <cstdint>
#include <ostream>
#include <tuple>
#include <vector>

#include "offgrid/nn/points.h"

namespace offgrid::nn {

/// For PointNextSetAbstraction.
struct PointNextSetAbstractionOptions {
  PointNextSetAbstractionOptions(int64_t in_channels, int64_t out_channels, double radius)
      : in_channels_(in_channels), out_channels_(out_channels), radius_(radius) {}

  /// @{
  /// The features of a point, not counting xyz, and of a centre.
  TORCH_ARG(int64_t, in_channels);
  TORCH_ARG(int64_t, out_channels);
  /// @}
  /// @{
  /// A ball's radius, in the unit of xyz, and its slots.
  TORCH_ARG(double, radius);
  TORCH_ARG(int64_t, nsample) = 32;
  /// @}
  /// One point in so many becomes a centre.
  TORCH_ARG(int64_t, stride) = 4;
  /// Hidden layers have half of out_channels.
  TORCH_ARG(int64_t, layers) = 1;
  /// Adds the centres' own features before the last ReLU.
  TORCH_ARG(bool, use_res) = false;
};

/// Samples N / stride centres, and pools a shared MLP over their balls. State: `convs.{k}.*`, and
/// `skipconv.0.*` with use_res if the widths differ.
class PointNextSetAbstractionImpl : public torch::nn::Cloneable<PointNextSetAbstractionImpl> {
 public:
  explicit PointNextSetAbstractionImpl(const PointNextSetAbstractionOptions& options_);

  /// The centres and their features. `picks` [B, M] may name the centres among the rows of `xyz`.
  std::tuple<at::Tensor, at::Tensor> forward(const at::Tensor& xyz, const at::Tensor& features,
                                             const at::Tensor& picks = {});
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  PointNextSetAbstractionOptions options;
  ListOf<SharedMlp> convs;      ///< one for each layer
  SharedMlp skipconv{nullptr};  ///< empty unless `use_res` has to change the width

 protected:
  FORWARD_HAS_DEFAULT_ARGS({2, torch::nn::AnyValue(at::Tensor())})
};
TORCH_MODULE(PointNextSetAbstraction);

/// For InvResMlp.
struct InvResMlpOptions {
  InvResMlpOptions(int64_t channels, double radius) : channels_(channels), radius_(radius) {}

  /// The features of a point, in and out.
  TORCH_ARG(int64_t, channels);
  /// @{
  /// A ball's radius, in the unit of xyz, and its slots.
  TORCH_ARG(double, radius);
  TORCH_ARG(int64_t, nsample) = 32;
  /// @}
  /// The width between the last two layers, over `channels`.
  TORCH_ARG(int64_t, expansion) = 4;
};

/// Pools one layer over the ball of every point, applies two wider ones, and adds the input. State:
/// `convs.convs.0.*`, `pwconv.{0,1}.*`.
class InvResMlpImpl : public torch::nn::Cloneable<InvResMlpImpl> {
 public:
  explicit InvResMlpImpl(const InvResMlpOptions& options_);

  /// `idx` may be the result of `query`, which the blocks of a stage can share.
  at::Tensor forward(const at::Tensor& xyz, const at::Tensor& features, const at::Tensor& idx = {});
  /// The ball of every point: int32 [B, N, nsample].
  [[nodiscard]] at::Tensor query(const at::Tensor& xyz) const;
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  InvResMlpOptions options;
  ListOf<SharedMlp> pwconv;  ///< the two layers after the pooling

 protected:
  FORWARD_HAS_DEFAULT_ARGS({2, torch::nn::AnyValue(at::Tensor())})
};
TORCH_MODULE(InvResMlp);

/// As FeaturePropagation, but on the channels [skip, interpolated]. `widths` are those joined
/// channels, and then each layer's. State: `convs.{k}.*`.
class PointNextFeaturePropagationImpl
    : public torch::nn::Cloneable<PointNextFeaturePropagationImpl> {
 public:
  /// It takes two or more widths.
  explicit PointNextFeaturePropagationImpl(std::vector<int64_t> widths_);

  /// Carries `known_features` [B, C, M] at `known` [B, M, 3] to `unknown` [B, N, 3], whose own
  /// features are `skip`. The result is [B, the last width, N].
  at::Tensor forward(const at::Tensor& unknown, const at::Tensor& known, const at::Tensor& skip,
                     const at::Tensor& known_features);
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  std::vector<int64_t> widths;  ///< the joined channels, then each layer's
  ListOf<SharedMlp> convs;      ///< one for each layer
};
TORCH_MODULE(PointNextFeaturePropagation);

}  // namespace offgrid::nn
