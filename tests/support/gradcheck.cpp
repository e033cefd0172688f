#include "support/gradcheck.h"

#include <torch/csrc/autograd/autograd.h>

namespace offgrid::test {
namespace {

constexpr double kStep = 1e-6;
constexpr double kRtol = 1e-3;
constexpr double kAtol = 1e-5;

// [count, elements]
Tensor directions_for(const Tensor& input) {
  constexpr int64_t kFewElements = 24;
  constexpr int64_t kProjections = 4;
  return input.numel() <= kFewElements ? at::eye(input.numel(), input.options())
                                       : at::randn({kProjections, input.numel()}, input.options());
}

}  // namespace

Tensors gradients(const Function& function, const Tensors& inputs, const Tensor& cotangent,
                  bool create_graph) {
  Tensors arguments;
  Tensors leaves;
  for (const Tensor& input : inputs) {
    const bool becomes_leaf = input.is_floating_point() && !input.requires_grad();
    arguments.push_back(becomes_leaf ? input.detach().requires_grad_() : input);
    if (input.is_floating_point()) {
      leaves.push_back(arguments.back());
    }
  }
  const Tensor output = function(arguments).front();
  Tensors result = output.requires_grad()
                       ? torch::autograd::grad({output}, leaves, {cotangent}, {}, create_graph,
                                               /*allow_unused=*/true)
                       : Tensors(leaves.size());
  for (size_t i = 0; i < result.size(); ++i) {
    result[i] = result[i].defined() ? result[i] : at::zeros_like(leaves[i]);
  }
  return result;
}

testing::AssertionResult gradcheck(const Function& function, const Tensors& inputs) {
  const Tensor cotangent = at::randn_like(function(inputs).front());
  const Tensors analytic = gradients(function, inputs, cotangent);
  auto next = analytic.begin();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].is_floating_point()) {
      continue;
    }
    const auto moved = [&](const Tensor& step) {
      Tensors arguments = inputs;
      arguments[i] = inputs[i] + step.view(inputs[i].sizes());
      return (function(arguments).front() * cotangent).sum().detach();
    };
    const Tensor directions = directions_for(inputs[i]);
    const Tensor numeric = directions.new_empty({directions.size(0)});
    for (int64_t d = 0; d < directions.size(0); ++d) {
      const Tensor step = kStep * directions[d];
      numeric[d] = (moved(step) - moved(-step)) / (2 * kStep);
    }
    auto result = close((directions * (next++)->flatten()).sum(1), numeric, kRtol, kAtol);
    if (!result) {
      return result << " in the gradient of input " << i;
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult gradgradcheck(const Function& function, const Tensors& inputs) {
  const auto backward = [&](const Tensors& arguments, bool create_graph) {
    Tensors all = gradients(function, {arguments.begin(), arguments.end() - 1}, arguments.back(),
                            create_graph);
    for (Tensor& part : all) {
      part = part.flatten();
    }
    return at::cat(all);
  };
  Tensors arguments = inputs;
  arguments.push_back(at::randn_like(function(inputs).front()));
  if (auto result = close(backward(arguments, true), backward(arguments, false), 1e-9, 1e-12);
      !result) {
    return result << " when the backward pass is recorded";
  }
  return gradcheck([&](const Tensors& all) { return Tensors{backward(all, true)}; }, arguments);
}

}  // namespace offgrid::test
