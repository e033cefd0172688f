// A torch::nn::ModuleList of one type of module.
#pragma once

#include <cstddef>

#include <torch/nn/modules/container/modulelist.h>

namespace offgrid::nn {

/// Register `list`. A vector of holders would go stale, since clone() replaces the modules.
template <class Holder>
struct ListOf {
  torch::nn::ModuleList list;  ///< owns the modules, under the names "0", "1" and so on

  /// @{
  /// As for a vector. The holders share their modules with the list.
  void push_back(const Holder& module) { list->push_back(module); }
  [[nodiscard]] size_t size() const { return list->size(); }
  Holder operator[](size_t i) const {
    return list->template ptr<typename Holder::ContainedType>(i);
  }
  /// @}
};

}  // namespace offgrid::nn
