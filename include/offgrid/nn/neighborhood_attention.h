// Neighbourhood attention as a layer, under NATTEN's parameter names.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <utility>
#include <vector>

#include <torch/arg.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/pimpl.h>

namespace offgrid::nn {

/// For NeighborhoodAttention.
struct NeighborhoodAttentionOptions {
  NeighborhoodAttentionOptions(int64_t embed_dim, int64_t num_heads,
                               std::vector<int64_t> kernel_size)
      : embed_dim_(embed_dim), num_heads_(num_heads), kernel_size_(std::move(kernel_size)) {}

  /// @{
  /// E, and the heads, which must divide it.
  TORCH_ARG(int64_t, embed_dim);
  TORCH_ARG(int64_t, num_heads);
  /// @}
  /// @{
  /// These four are as in ops::NeighborhoodOptions.
  TORCH_ARG(std::vector<int64_t>, kernel_size);
  TORCH_ARG(std::vector<int64_t>, stride) = { 1 };
  TORCH_ARG(std::vector<int64_t>, dilation) = { 1 };
  TORCH_ARG(std::vector<bool>, is_causal) = { false };
  /// @}
  /// In `qkv`. `proj` always has one.
  TORCH_ARG(bool, qkv_bias) = true;
  /// Multiplies the scores. By default, one over the root of a head's features.
  TORCH_ARG(std::optional<double>, qk_scale);
  /// The dropout after `proj`, in training.
  TORCH_ARG(double, proj_drop) = 0;
};

/// Maps [B, *shape, E], with 1 to 3 axes in `shape`, through `qkv`, attention and `proj`.
class NeighborhoodAttentionImpl : public torch::nn::Cloneable<NeighborhoodAttentionImpl> {
 public:
  explicit NeighborhoodAttentionImpl(NeighborhoodAttentionOptions options_);

  /// The result has the shape of `x`.
  at::Tensor forward(const at::Tensor& x);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  NeighborhoodAttentionOptions options;
  torch::nn::Linear qkv{nullptr};   ///< from E features to 3 E
  torch::nn::Linear proj{nullptr};  ///< from E to E
};
TORCH_MODULE(NeighborhoodAttention);

}  // namespace offgrid::nn
