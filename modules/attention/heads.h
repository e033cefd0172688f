// Between tokens [B, L, E] and heads [B, H, L, D].
#pragma once

#include <torch/nn/modules/linear.h>

namespace offgrid::nn {

inline void check_heads(const char* module, int64_t features, int64_t heads, bool rotary) {
  constexpr int64_t kLargestHead = 256;
  TORCH_CHECK(heads > 0 && features > 0 && features % heads == 0, module, ": the ", features,
              " features must be a positive multiple of the ", heads, " heads");
  TORCH_CHECK(features / heads <= kLargestHead && (!rotary || features / heads % 2 == 0), module,
              ": the head size is ", features / heads, ", but must be at most ", kLargestHead,
              rotary ? ", and even for rotary positions" : "");
}

inline void check_tokens(const char* module, const at::Tensor& x, int64_t features) {
  TORCH_CHECK(x.dim() == 3 && x.size(2) == features, module, ": the input must be [B, L, ",
              features, "], but has shape ", x.sizes());
}

// [B, L, E] -> [B, heads, L, D], as a view of the projection.
inline at::Tensor heads_of(const char* module, torch::nn::Linear& projection, const at::Tensor& x,
                           int64_t head_size) {
  check_tokens(module, x, projection->options.in_features());
  return projection(x)
      .unflatten(2, {projection->options.out_features() / head_size, head_size})
      .transpose(1, 2);
}

inline at::Tensor joined_heads(const at::Tensor& heads) { return heads.transpose(1, 2).flatten(2); }

inline void check_groups(const char* module, int64_t heads, int64_t key_heads) {
  TORCH_CHECK(key_heads > 0 && heads % key_heads == 0, module, ": num_key_value_heads (", key_heads,
              ") must divide num_heads (", heads, ")");
}

}  // namespace offgrid::nn
