// Submodules under dotted names, such as the `enc.0.block1` of a network from Python.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include <torch/nn/module.h>

namespace offgrid::nn {

/// Registers `module` below `root`, and makes plain containers for the parts of `path` before the
/// last.
void add_module(torch::nn::Module& root, std::string_view path,
                std::shared_ptr<torch::nn::Module> module);

/// The module at `path`. Look it up at each use, since clone() replaces modules.
torch::nn::Module& module_at(const torch::nn::Module& root, std::string_view path);

/// The same as the module that `Holder` holds. It throws `std::bad_cast` if it is of another type.
template <class Holder>
auto& module_at(const torch::nn::Module& root, std::string_view path) {
  return dynamic_cast<typename Holder::ContainedType&>(module_at(root, path));
}

}  // namespace offgrid::nn
