// The fused kernels as registered ops.
#pragma once

#include <string_view>
#include <tuple>

#include <ATen/core/Tensor.h>

#include "attention/core/kernels.h"

namespace offgrid::attention {

// What the forward and backward kernels share.
struct Operands {
  std::string_view op;
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor mask;   // of the keys; optional
  at::Tensor seeds;  // for dropout
  int64_t block_size = kTile;
  bool causal = false;
  double scale = 1;
  double dropout = 0;
  bool masks_queries = false;  // with the keys' mask
};

// The output and lse, which start from those of the prior if they are defined.
std::tuple<at::Tensor, at::Tensor> forward_pass(const Operands& operands,
                                                const at::Tensor& by_query,
                                                const at::Tensor& prior_output,
                                                const at::Tensor& prior_lse);

// The results of a forward pass, and their gradients. `grad_lse` is optional.
struct Results {
  at::Tensor output;
  at::Tensor lse;
  at::Tensor grad_output;
  at::Tensor grad_lse;

  // With the strides that kernels take.
  [[nodiscard]] Results for_kernels() const;
  [[nodiscard]] at::Tensor allocate_statistics() const;
  [[nodiscard]] StatisticsParams params(const at::Tensor& statistics) const;
};

// What the backward pass needs of each query.
at::Tensor statistics_pass(std::string_view op, const Results& results);

// The gradients of query, key and value. The first is empty without `by_query`, and the others
// without `by_key`. `addends` is optional: their Gradient::addend, stacked.
std::tuple<at::Tensor, at::Tensor, at::Tensor> backward_pass(
    const Operands& operands, const at::Tensor& grad_output, const at::Tensor& statistics,
    const at::Tensor& addends, const at::Tensor& by_query, const at::Tensor& by_key);

}  // namespace offgrid::attention
