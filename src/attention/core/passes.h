// The fused kernels as registered ops.
#pragma once

#include <string_view>
#include <tuple>

#include <ATen/core/Tensor.h>

#include "attention/core/pattern.h"

namespace offgrid::attention {

// The output and lse, which start from those of the prior if they are defined.
std::tuple<at::Tensor, at::Tensor> forward_pass(const Operands& operands,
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

// Each that is not wanted is empty. That of the bias is [B, H, Lk], and comes with those of the
// keys.
struct Gradients {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor key_bias;
};

struct Wanted {
  bool query;
  bool keys;
  bool key_bias;
};

// `addends` is optional: the Gradient::addend of query, key and value, stacked.
Gradients backward_pass(const Operands& operands, const at::Tensor& grad_output,
                        const at::Tensor& statistics, const at::Tensor& addends, Wanted wanted);

}  // namespace offgrid::attention
