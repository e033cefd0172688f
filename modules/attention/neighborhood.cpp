#include <ATen/ops/dropout.h>

#include "offgrid/nn/neighborhood_attention.h"
#include "offgrid/ops/neighborhood_attention.h"

#include "heads.h"

namespace offgrid::nn {

NeighborhoodAttentionImpl::NeighborhoodAttentionImpl(NeighborhoodAttentionOptions options_)
    : options(std::move(options_)) {
  NeighborhoodAttentionImpl::reset();
}

void NeighborhoodAttentionImpl::reset() {
  const int64_t features = options.embed_dim();
  check_heads("NeighborhoodAttention", features, options.num_heads(), /*rotary=*/false);
  qkv = register_module(
      "qkv",
      torch::nn::Linear(torch::nn::LinearOptions(features, 3 * features).bias(options.qkv_bias())));
  proj = register_module("proj", torch::nn::Linear(features, features));
}

at::Tensor NeighborhoodAttentionImpl::forward(const at::Tensor& x) {
  TORCH_CHECK(x.dim() >= 3 && x.dim() <= 5 && x.size(-1) == options.embed_dim(),
              "NeighborhoodAttention: the input must be [B, *shape, ", options.embed_dim(),
              "] with 1 to 3 axes in shape, but has shape ", x.sizes());
  const int64_t heads = options.num_heads();
  const std::vector<at::Tensor> parts =
      qkv(x).unflatten(-1, {3, heads, options.embed_dim() / heads}).unbind(-3);
  const at::Tensor output = ops::neighborhood_attention(parts[0], parts[1], parts[2],
                                                        {.kernel_size = options.kernel_size(),
                                                         .stride = options.stride(),
                                                         .dilation = options.dilation(),
                                                         .is_causal = options.is_causal(),
                                                         .scale = options.qk_scale()})
                                .output;
  return at::dropout(proj(output.flatten(-2)), options.proj_drop(), is_training());
}

void NeighborhoodAttentionImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::NeighborhoodAttention(" << options.embed_dim() << ", "
         << options.num_heads() << ", kernel_size=" << at::IntArrayRef(options.kernel_size())
         << ")";
}

}  // namespace offgrid::nn
