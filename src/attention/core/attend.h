// Fused attention with its derivative, for checked and prepared operands.
#pragma once

#include <memory>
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

// The output and lse. `prior` may be null.
std::tuple<at::Tensor, at::Tensor> attend(const Operands& operands,
                                          const std::shared_ptr<const PriorAttention>& prior = {});

}  // namespace offgrid::attention
