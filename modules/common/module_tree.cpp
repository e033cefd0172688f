#include "offgrid/nn/module_tree.h"

#include <utility>

#include <torch/nn/modules/container/moduledict.h>

namespace offgrid::nn {

using torch::nn::Module;
using torch::nn::ModuleDictImpl;

// NOLINTNEXTLINE(misc-no-recursion): once for each dot of the path.
void add_module(Module& root, std::string_view path, std::shared_ptr<Module> module) {
  const size_t dot = path.find('.');
  const std::string name(path.substr(0, dot));
  if (dot != std::string_view::npos) {
    if (!root.named_children().contains(name)) {
      add_module(root, name, std::make_shared<ModuleDictImpl>());
    }
    add_module(module_at(root, name), path.substr(dot + 1), std::move(module));
  } else if (auto* container = root.as<ModuleDictImpl>()) {
    container->update(std::vector{std::pair(name, std::move(module))});
  } else {
    root.register_module(name, std::move(module));
  }
}

// NOLINTNEXTLINE(misc-no-recursion): once for each dot of the path.
Module& module_at(const Module& root, std::string_view path) {
  const size_t dot = path.find('.');
  const std::string name(path.substr(0, dot));
  const auto* container = root.as<ModuleDictImpl>();
  Module& child = container != nullptr ? *(*container)[name] : *root.named_children()[name];
  return dot == std::string_view::npos ? child : module_at(child, path.substr(dot + 1));
}

}  // namespace offgrid::nn
