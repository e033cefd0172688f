// For a backward pass that has no derivative of its own.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <string_view>

#include "core/op.h"

namespace offgrid::core {

struct NoSecondDerivative : Function<NoSecondDerivative> {
  static variable_list forward(AutogradContext* context, at::TensorList /*sources*/,
                               std::string_view op, const std::function<variable_list()>& compute) {
    context->saved_data["op"] = std::string(op);
    return compute();
  }

  static variable_list backward(AutogradContext* context, const variable_list& /*grads*/) {
    TORCH_CHECK(false, context->saved_data["op"].toStringRef(), ": has no second derivative");
  }
};

// Returns compute(), whose results may be undefined. If the pass is being recorded, it ties them to
// the `sources` that they were computed from, so that differentiating them throws.
inline variable_list once_differentiable(std::string_view op, variable_list sources,
                                         const std::function<variable_list()>& compute) {
  if (!at::GradMode::is_enabled()) {
    return compute();
  }
  const auto is_undefined = [](const at::Tensor& tensor) { return !tensor.defined(); };
  std::erase_if(sources, is_undefined);
  // A Function cannot return an undefined tensor.
  variable_list results;
  const std::function defined_results = [&] {
    variable_list defined = results = compute();
    std::erase_if(defined, is_undefined);
    return defined;
  };
  const variable_list tied =
      NoSecondDerivative::apply(at::TensorList(sources), op, defined_results);
  auto next = tied.begin();
  for (at::Tensor& result : results) {
    result = result.defined() ? *next++ : result;
  }
  return results;
}

}  // namespace offgrid::core
