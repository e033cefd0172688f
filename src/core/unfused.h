// For a fused backward pass whose own derivative comes from an unfused formula.
#pragma once

#include <functional>

#include <ATen/ops/alias.h>
#include <torch/csrc/autograd/autograd.h>

#include "core/op.h"

namespace offgrid::core {

// The gradient of `formula` for each of `inputs`, as differentiable ops. It is undefined for an
// input that is undefined or needs none.
inline variable_list unfused_gradients(
    variable_list inputs, const at::Tensor& grad,
    const std::function<at::Tensor(const variable_list&)>& formula) {
  variable_list wanted;
  for (at::Tensor& input : inputs) {
    if (input.defined() && input.requires_grad()) {
      // One input may be another, or computed from it. Each gets only its own share.
      input = wanted.emplace_back(at::alias(input));
    }
  }
  const variable_list found =
      torch::autograd::grad({formula(inputs)}, wanted, {grad}, /*retain_graph=*/true,
                            /*create_graph=*/true, /*allow_unused=*/true);
  auto next = found.begin();
  for (at::Tensor& input : inputs) {
    input = input.defined() && input.requires_grad() ? *next++ : at::Tensor();
  }
  return inputs;
}

}  // namespace offgrid::core
