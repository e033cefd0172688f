// Point Transformer V3's layers, under Pointcept's parameter names. Features are [V, channels], and
// ops/serialize.h makes the patches and clusters, which a stage's layers share.
#pragma once

#include <cstdint>
#include <ostream>
#include <string>

#include <torch/arg.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/linear.h>

#include "offgrid/nn/list_of.h"
#include "offgrid/nn/sparse_conv.h"
#include "offgrid/ops/serialize.h"

namespace offgrid::nn {

/// For SerializedAttention.
struct SerializedAttentionOptions {
  SerializedAttentionOptions(int64_t channels, int64_t num_heads)
      : channels_(channels), num_heads_(num_heads) {}

  /// @{
  /// The features of a site, and the heads, which must divide them.
  TORCH_ARG(int64_t, channels);
  TORCH_ARG(int64_t, num_heads);
  /// @}
  /// Which curve's patches it takes.
  TORCH_ARG(int64_t, order_index) = 0;
};

/// Attention within each patch. State: `qkv.*`, `proj.*`.
///
///     at::Tensor y = SerializedAttention(64, 4)(x, ops::serialized_patches(serialization, 1024));
class SerializedAttentionImpl : public torch::nn::Cloneable<SerializedAttentionImpl> {
 public:
  /// On the patches of the first curve.
  SerializedAttentionImpl(int64_t channels, int64_t num_heads)
      : SerializedAttentionImpl(SerializedAttentionOptions(channels, num_heads)) {}
  explicit SerializedAttentionImpl(const SerializedAttentionOptions& options_);

  /// The result is [V, channels], in the order of `features` and not of the curve.
  at::Tensor forward(const at::Tensor& features, const ops::Patches& patches);
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  SerializedAttentionOptions options;
  torch::nn::Linear qkv{nullptr};   ///< from channels to 3 channels
  torch::nn::Linear proj{nullptr};  ///< from channels to channels
};
TORCH_MODULE(SerializedAttention);

/// For SerializedPooling.
struct SerializedPoolingOptions {
  SerializedPoolingOptions(int64_t in_channels, int64_t out_channels)
      : in_channels_(in_channels), out_channels_(out_channels) {}

  /// @{
  /// The features of a fine site, and of a cluster.
  TORCH_ARG(int64_t, in_channels);
  TORCH_ARG(int64_t, out_channels);
  /// @}
  /// As in ops::voxel_pool.
  TORCH_ARG(std::string, reduce) = "max";
};

/// A Linear, a reduction over each cluster, BatchNorm and GELU. State: `proj.*`, `norm.0.*`.
///
///     const ops::Clusters clusters = ops::serialized_clusters(indices, serialization, 2);
///     at::Tensor y = SerializedPooling(32, 64)(x, clusters);
class SerializedPoolingImpl : public torch::nn::Cloneable<SerializedPoolingImpl> {
 public:
  /// With the maximum as the reduction.
  SerializedPoolingImpl(int64_t in_channels, int64_t out_channels)
      : SerializedPoolingImpl(SerializedPoolingOptions(in_channels, out_channels)) {}
  explicit SerializedPoolingImpl(SerializedPoolingOptions options_);

  /// [V, in_channels] gives [clusters, out_channels].
  at::Tensor forward(const at::Tensor& features, const ops::Voxels& clusters);
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  SerializedPoolingOptions options;
  torch::nn::Linear proj{nullptr};  ///< applied to the fine sites, before the reduction
  ListOf<SparseBatchNorm> norm;     ///< a list of one, for its name
};
TORCH_MODULE(SerializedPooling);

}  // namespace offgrid::nn
