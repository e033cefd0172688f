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

struct SerializedAttentionOptions {
  SerializedAttentionOptions(int64_t channels, int64_t num_heads)
      : channels_(channels), num_heads_(num_heads) {}

  TORCH_ARG(int64_t, channels);
  TORCH_ARG(int64_t, num_heads);
  /// Which curve's patches it takes.
  TORCH_ARG(int64_t, order_index) = 0;
};

/// Attention within each patch. State: `qkv.*`, `proj.*`.
///
///     at::Tensor y = SerializedAttention(64, 4)(x, ops::serialized_patches(serialization, 1024));
class SerializedAttentionImpl : public torch::nn::Cloneable<SerializedAttentionImpl> {
 public:
  SerializedAttentionImpl(int64_t channels, int64_t num_heads)
      : SerializedAttentionImpl(SerializedAttentionOptions(channels, num_heads)) {}
  explicit SerializedAttentionImpl(const SerializedAttentionOptions& options_);

  at::Tensor forward(const at::Tensor& features, const ops::Patches& patches);
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  SerializedAttentionOptions options;
  torch::nn::Linear qkv{nullptr};
  torch::nn::Linear proj{nullptr};
};
TORCH_MODULE(SerializedAttention);

struct SerializedPoolingOptions {
  SerializedPoolingOptions(int64_t in_channels, int64_t out_channels)
      : in_channels_(in_channels), out_channels_(out_channels) {}

  TORCH_ARG(int64_t, in_channels);
  TORCH_ARG(int64_t, out_channels);
  /// As in ops::voxel_pool.
  TORCH_ARG(std::string, reduce) = "max";
};

/// A Linear, a reduction over each cluster, BatchNorm and GELU. State: `proj.*`, `norm.0.*`.
///
///     const ops::Clusters clusters = ops::serialized_clusters(indices, serialization, 2);
///     at::Tensor y = SerializedPooling(32, 64)(x, clusters);
class SerializedPoolingImpl : public torch::nn::Cloneable<SerializedPoolingImpl> {
 public:
  SerializedPoolingImpl(int64_t in_channels, int64_t out_channels)
      : SerializedPoolingImpl(SerializedPoolingOptions(in_channels, out_channels)) {}
  explicit SerializedPoolingImpl(SerializedPoolingOptions options_);

  at::Tensor forward(const at::Tensor& features, const ops::Voxels& clusters);
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  SerializedPoolingOptions options;
  torch::nn::Linear proj{nullptr};
  ListOf<SparseBatchNorm> norm;
};
TORCH_MODULE(SerializedPooling);

}  // namespace offgrid::nn
