// Fused attention with its derivative, for checked and prepared operands.
#pragma once

#include <memory>
#include <string_view>
#include <tuple>

#include <ATen/core/Tensor.h>

#include "attention/coarse.h"

namespace offgrid::attention {

struct Pattern {
  std::string_view op;
  at::Tensor by_query;
  at::Tensor by_key;  // if undefined, the backward pass makes it
  int64_t block_size = kTile;
  bool causal = false;
  double scale = 1;
  double dropout = 0;
  bool masks_queries = false;  // with the keys' mask
  std::shared_ptr<const Coarse> coarse;
};

// The output and lse. `mask` may be undefined.
std::tuple<at::Tensor, at::Tensor> attend(const at::Tensor& query, const at::Tensor& key,
                                          const at::Tensor& value, const at::Tensor& mask,
                                          const Pattern& pattern);

}  // namespace offgrid::attention
