#pragma once

#include <utility>

#include <torch/csrc/autograd/custom_function.h>

namespace offgrid::core {

// Keeps a value that is no tensor, such as a plan, for a backward pass.
template <class T>
struct Saved : torch::CustomClassHolder {
  explicit Saved(T given) : value(std::move(given)) {}

  static void put(torch::autograd::AutogradContext* context, T given) {
    context->saved_data["saved"] =
        c10::IValue::make_capsule(c10::make_intrusive<Saved>(std::move(given)));
  }
  static const T& get(torch::autograd::AutogradContext* context) {
    return static_cast<const Saved&>(*context->saved_data["saved"].toCapsule()).value;
  }

  T value;
};

}  // namespace offgrid::core
