// Fused attention with its derivative, for checked and prepared operands.
#pragma once

#include <memory>
#include <string_view>
#include <tuple>

#include <ATen/core/Tensor.h>

#include "attention/core/passes.h"

namespace offgrid::attention {

// Attention to other keys, which the caller has computed from the same query, key and value. The
// fused kernels merge it with their own.
class PriorAttention {
 public:
  virtual ~PriorAttention() = default;

  // What InitialState points to.
  [[nodiscard]] virtual at::Tensor output() const = 0;
  [[nodiscard]] virtual at::Tensor lse() const = 0;

  // The result of statistics_pass, which it may fuse with a pass of its own over the output's
  // gradient, and the Gradient::addend of query, key and value, stacked. `mask` is that of the
  // queries.
  [[nodiscard]] virtual std::tuple<at::Tensor, at::Tensor> gradients(
      const Results& results, const at::Tensor& mask) const = 0;
};

struct Pattern {
  std::string_view op;
  at::Tensor by_query;
  at::Tensor by_key;  // if undefined, the backward pass makes it
  int64_t block_size = kTile;
  bool causal = false;
  double scale = 1;
  double dropout = 0;
  bool masks_queries = false;                     // with the keys' mask
  std::shared_ptr<const PriorAttention> initial;  // or null
};

// The output and lse. `mask` may be undefined.
std::tuple<at::Tensor, at::Tensor> attend(const at::Tensor& query, const at::Tensor& key,
                                          const at::Tensor& value, const at::Tensor& mask,
                                          const Pattern& pattern);

}  // namespace offgrid::attention
