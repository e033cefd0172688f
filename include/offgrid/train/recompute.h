// Activation checkpointing: memory for time.
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>
#include <torch/nn/pimpl.h>

namespace offgrid::train {

/// What checkpoint_activations runs, and then runs again in the backward pass.
using TensorFunction = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

namespace detail {

std::vector<at::Tensor> checkpoint_function(TensorFunction function,
                                            const std::vector<at::Tensor>& inputs);

template <class Callable, size_t... kPlaces>
at::Tensor call_unpacked(Callable& callable, const std::vector<at::Tensor>& inputs,
                         std::index_sequence<kPlaces...> /*places*/) {
  // A Sequential has no call operator that compiles.
  if constexpr (torch::detail::is_module_holder<Callable>::value) {
    return callable->forward(inputs[kPlaces]...);
  } else {
    return callable(inputs[kPlaces]...);
  }
}

}  // namespace detail

/// function(inputs), keeping only the inputs. The backward pass calls `function` again, with the
/// same random numbers and autocast settings. Whatever it updates in place, such as BatchNorm's
/// statistics, is updated once. It works with torch::autograd::grad, to any order, and nested.
///
/// `function` is kept until then, so it must own what it refers to, and do the same both times. It
/// may use parameters, which get their gradients. Any other tensor that needs a gradient must be
/// one of `inputs`, and so must a parameter with a hook: both are errors otherwise.
template <class Callable>
std::vector<at::Tensor> checkpoint_activations(Callable function,
                                               const std::vector<at::Tensor>& inputs) {
  return detail::checkpoint_function(std::move(function), inputs);
}

/// The same for a module, or a function, from some tensors to one.
///
///     at::Tensor y = checkpoint_activations(block, x);
template <class Callable, class... Rest>
at::Tensor checkpoint_activations(Callable callable, const at::Tensor& first, const Rest&... rest) {
  const TensorFunction function =
      [callable = std::move(callable)](const std::vector<at::Tensor>& inputs) mutable {
        return std::vector{detail::call_unpacked(callable, inputs,
                                                 std::make_index_sequence<1 + sizeof...(Rest)>())};
      };
  return detail::checkpoint_function(function, std::vector<at::Tensor>{first, rest...}).front();
}

}  // namespace offgrid::train
