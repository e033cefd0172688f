// A network of the caller's that a layer applies.
#pragma once

#include <memory>
#include <utility>

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

namespace offgrid::nn {

/// Any module whose `forward` maps one tensor to another. Unlike `torch::nn::AnyModule`, it can
/// hold a `Sequential`. Pass the module as it is; the layer shares it with the caller.
class Subnetwork {
 public:
  Subnetwork() = default;

  /// @{
  /// From a module or its holder. By default it is empty.
  template <class Impl>
  Subnetwork(std::shared_ptr<Impl> module)  // NOLINT(google-explicit-constructor)
      : module_(std::move(module)), forward_([](torch::nn::Module& self, const at::Tensor& x) {
          return at::Tensor(dynamic_cast<Impl&>(self).forward(x));
        }) {}

  template <class Impl>
  Subnetwork(const torch::nn::ModuleHolder<Impl>& holder)  // NOLINT(google-explicit-constructor)
      : Subnetwork(holder.ptr()) {}
  /// @}

  /// Whether no module was given.
  [[nodiscard]] bool empty() const { return module_ == nullptr; }
  /// For the layer to register. It is null if the subnetwork is empty.
  [[nodiscard]] const std::shared_ptr<torch::nn::Module>& module() const { return module_; }

  /// An empty subnetwork is the identity.
  at::Tensor operator()(const at::Tensor& x) const { return empty() ? x : forward_(*module_, x); }

  /// A deep copy.
  [[nodiscard]] Subnetwork clone() const {
    Subnetwork copy = *this;
    copy.module_ = empty() ? nullptr : module_->clone();
    return copy;
  }

 private:
  std::shared_ptr<torch::nn::Module> module_;
  at::Tensor (*forward_)(torch::nn::Module&, const at::Tensor&) = nullptr;
};

}  // namespace offgrid::nn
