#include "offgrid/train/domain.h"

#include <algorithm>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include <cxxabi.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/normalization.h>

namespace offgrid::train {
namespace {

using torch::nn::Module;

template <size_t kAxes, class Convolution>
bool is_one_by_one(const Module& module) {
  const auto* layer = dynamic_cast<const Convolution*>(&module);
  if (layer == nullptr) {
    return false;
  }
  const auto are_all = [](at::IntArrayRef sizes, int64_t wanted) {
    return std::ranges::count(sizes, wanted) == std::ssize(sizes);
  };
  const auto* padding = std::get_if<torch::ExpandingArray<kAxes>>(&layer->options.padding());
  return are_all(layer->options.kernel_size(), 1) && are_all(layer->options.stride(), 1) &&
         (padding == nullptr || are_all(*padding, 0));
}

// By name, since this library does not link offgrid's layers. A user's type is judged by its bases,
// which the ABI lists.
// NOLINTNEXTLINE(misc-no-recursion): as deep as the classes derive.
bool is_pointwise_kind(const std::type_info& type) {
  static const std::set<std::string_view> kinds{
      "Module",          "Cloneable",      "ComplexModule",     "SequentialImpl",
      "ModuleListImpl",  "ModuleDictImpl", "ParameterListImpl", "ParameterDictImpl",
      "FunctionalImpl",  "IdentityImpl",   "LinearImpl",        "BilinearImpl",
      "EmbeddingImpl",   "DropoutImpl",    "ReLUImpl",          "ReLU6Impl",
      "LeakyReLUImpl",   "PReLUImpl",      "ELUImpl",           "SELUImpl",
      "CELUImpl",        "GELUImpl",       "SiLUImpl",          "MishImpl",
      "SoftplusImpl",    "SoftsignImpl",   "SigmoidImpl",       "LogSigmoidImpl",
      "TanhImpl",        "HardtanhImpl",   "RMSNormImpl",       "GatedMlpImpl",
      "DecoderLayerImpl"};
  const std::string demangled = c10::demangle(type.name());
  const std::string_view name = std::string_view(demangled).substr(0, demangled.find('<'));
  for (const std::string_view space : {"torch::nn::", "offgrid::nn::", "offgrid::models::"}) {
    if (name.starts_with(space)) {
      return kinds.contains(name.substr(space.size()));
    }
  }
  if (const auto* single = dynamic_cast<const abi::__si_class_type_info*>(&type)) {
    return is_pointwise_kind(*single->__base_type);
  }
  bool are_pointwise = true;
  if (const auto* several = dynamic_cast<const abi::__vmi_class_type_info*>(&type)) {
    for (const auto& base : std::span(&several->__base_info[0], several->__base_count)) {
      are_pointwise = are_pointwise && is_pointwise_kind(*base.__base_type);
    }
  }
  return are_pointwise;
}

bool treats_rows_apart(const Module& module) {
  const auto* norm = dynamic_cast<const torch::nn::LayerNormImpl*>(&module);
  return is_pointwise_kind(typeid(module)) || is_one_by_one<1, torch::nn::Conv1dImpl>(module) ||
         is_one_by_one<2, torch::nn::Conv2dImpl>(module) ||
         (norm != nullptr && norm->options.normalized_shape().size() == 1);
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the modules nest.
void find_splittable(Module& module, const std::string& path, bool is_checked,
                     std::vector<Splittable*>& found) {
  auto* const splittable = dynamic_cast<Splittable*>(&module);
  if (splittable != nullptr) {
    found.push_back(splittable);
  }
  is_checked = is_checked && splittable == nullptr;
  TORCH_CHECK(!is_checked || treats_rows_apart(module), "split_sample: ", path, " is a ",
              module.name(),
              ", which may take one process's part for the whole sample. If it does not, put it in "
              "a module that derives from train::Splittable");
  for (const auto& child : module.named_children()) {
    find_splittable(*child.value(), path + "." + child.key(), is_checked, found);
  }
}

}  // namespace

Domain::Domain(const ProcessGroup& group) {
  if (group.communicator() != nullptr) {
    members_ = Members{group,
                       group.rank(),
                       group.size(),
                       &ProcessGroup::share,
                       train::all_reduce,
                       train::all_gather,
                       train::all_to_all,
                       train::halo_exchange,
                       train::check_same};
  }
}

void split_sample(Module& model, const Domain& domain) {
  std::vector<Splittable*> layers;
  find_splittable(model, "model", domain.is_split(), layers);
  try {
    for (Splittable* layer : layers) {
      layer->split(domain);
    }
  } catch (const c10::Error&) {
    for (Splittable* layer : layers) {  // since no input would suit a model that is half split
      layer->split({});
    }
    throw;
  }
}

}  // namespace offgrid::train
