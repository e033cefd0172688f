// Registers a host function as an op and calls it through the dispatcher.
//
//   at::Tensor twice(const at::Tensor& x);                     // checks, allocates, launches
//   struct Twice : core::Function<Twice> { ... };              // forward calls core::below<twice>
//   core::define<twice, Twice>(library, "twice(Tensor x) -> Tensor");
//   at::Tensor y = core::call<twice>(x);
//
// While a model is traced, the host function gets Meta tensors whose sizes may be symbolic. It must
// allocate its results, and return before it reads a size as a number. See core/sizes.h.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "core/sizes.h"

namespace offgrid::core {

using torch::autograd::AutogradContext;
using torch::autograd::Function;
using torch::autograd::variable_list;

// Whether autograd must see a call with this argument. Making its node takes as long as a small op.
template <class Argument>
bool is_tracked(const Argument& argument) {
  if constexpr (std::is_same_v<Argument, at::Tensor>) {
    return argument.defined() && ((argument.requires_grad() && c10::GradMode::is_enabled()) ||
                                  argument._fw_grad(/*level=*/0).defined());
  } else if constexpr (std::is_same_v<Argument, std::optional<at::Tensor>>) {
    return argument.has_value() && is_tracked(*argument);
  } else if constexpr (std::is_convertible_v<Argument, at::TensorList>) {
    return std::ranges::any_of(argument, is_tracked<at::Tensor>);
  } else {
    return false;
  }
}

template <auto kHost>
struct Op;

template <class Result, class... Args, Result (*kHost)(Args...)>
struct Op<kHost> {
  static std::string& name() {
    static std::string qualified;
    return qualified;
  }

  static Result call(Args... args) {
    static const auto handle = c10::Dispatcher::singleton()
                                   .findSchemaOrThrow(name().c_str(), "")
                                   .template typed<Result(Args...)>();
    return handle.call(std::forward<Args>(args)...);
  }

  template <class Derivative>
  static Result differentiate(Args... args) {
    if (!(is_tracked(args) || ...)) {
      const at::AutoDispatchBelowADInplaceOrView guard;
      return call(args...);
    }
    if constexpr (std::is_same_v<Result, at::Tensor>) {
      return Derivative::apply(args...);
    } else {
      variable_list pair = Derivative::apply(args...);
      return {std::move(pair[0]), std::move(pair[1])};
    }
  }
};

template <auto kHost, class... Args>
auto call(Args&&... args) {
  return Op<kHost>::call(std::forward<Args>(args)...);
}

// The same call from inside the op's own Function::forward.
template <auto kHost, class... Args>
auto below(Args&&... args) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return Op<kHost>::call(std::forward<Args>(args)...);
}

// Declares the schema and returns the op's name.
inline std::string declare(torch::Library& library, const std::string& schema) {
  library.def(torch::schema(schema.c_str()), {at::Tag::pt2_compliant_tag});
  return schema.substr(0, schema.find('('));
}

// An op with kernels of its own; `kHost` serves CPU, CUDA and Meta. Without a `Derivative`,
// differentiating it throws.
template <auto kHost, class Derivative = void>
void define(torch::Library& library, const std::string& schema) {
  const std::string name = declare(library, schema);
  Op<kHost>::name() = "offgrid::" + name;
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, kHost));
  if constexpr (std::is_void_v<Derivative>) {
    library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Autograd,
                                               torch::autograd::autogradNotImplementedFallback()));
  } else {
    library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Autograd,
                                               &Op<kHost>::template differentiate<Derivative>));
  }
}

// An op made of other ops, whose derivatives it inherits.
template <class Host>
void define_composite(torch::Library& library, const std::string& schema, Host host) {
  library.impl(declare(library, schema).c_str(),
               torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, std::move(host)));
}

// AOTInductor 2.11 passes a ScalarType argument as another dtype, so primitives take its number.
inline int64_t dtype_number(at::ScalarType dtype) { return static_cast<int64_t>(dtype); }
inline at::ScalarType numbered_dtype(int64_t number) { return static_cast<at::ScalarType>(number); }

// What Function::backward returns when the differentiable arguments come first.
template <class Result, class... Args>
variable_list leading_gradients(Result (* /*host*/)(Args...),
                                std::initializer_list<at::Tensor> gradients) {
  variable_list all(gradients);
  all.resize(sizeof...(Args));
  return all;
}

}  // namespace offgrid::core
