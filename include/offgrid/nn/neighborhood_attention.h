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

struct NeighborhoodAttentionOptions {
  NeighborhoodAttentionOptions(int64_t embed_dim, int64_t num_heads,
                               std::vector<int64_t> kernel_size)
      : embed_dim_(embed_dim), num_heads_(num_heads), kernel_size_(std::move(kernel_size)) {}

  TORCH_ARG(int64_t, embed_dim);
  TORCH_ARG(int64_t, num_heads);
  /// These four are as in ops::NeighborhoodOptions.
  TORCH_ARG(std::vector<int64_t>, kernel_size);
  TORCH_ARG(std::vector<int64_t>, stride) = { 1 };
  TORCH_ARG(std::vector<int64_t>, dilation) = { 1 };
  TORCH_ARG(std::vector<bool>, is_causal) = { false };
  TORCH_ARG(bool, qkv_bias) = true;
  TORCH_ARG(std::optional<double>, qk_scale);
  TORCH_ARG(double, proj_drop) = 0;
};

/// Maps [B, *shape, E], with 1 to 3 axes in `shape`, through `qkv`, attention and `proj`.
class NeighborhoodAttentionImpl : public torch::nn::Cloneable<NeighborhoodAttentionImpl> {
 public:
  explicit NeighborhoodAttentionImpl(NeighborhoodAttentionOptions options_);

  at::Tensor forward(const at::Tensor& x);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  NeighborhoodAttentionOptions options;
  torch::nn::Linear qkv{nullptr};
  torch::nn::Linear proj{nullptr};
};
TORCH_MODULE(NeighborhoodAttention);

}  // namespace offgrid::nn
