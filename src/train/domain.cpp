#include "offgrid/train/domain.h"

#include <algorithm>
#include <set>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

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

// By its type's name, since this library does not link offgrid's layers.
bool treats_rows_apart(const Module& module) {
  static const std::set<std::string_view> kinds{"torch::nn::Module",
                                                "torch::nn::SequentialImpl",
                                                "torch::nn::ModuleListImpl",
                                                "torch::nn::ModuleDictImpl",
                                                "torch::nn::ParameterListImpl",
                                                "torch::nn::ParameterDictImpl",
                                                "torch::nn::FunctionalImpl",
                                                "torch::nn::IdentityImpl",
                                                "torch::nn::LinearImpl",
                                                "torch::nn::EmbeddingImpl",
                                                "torch::nn::DropoutImpl",
                                                "torch::nn::ReLUImpl",
                                                "torch::nn::LeakyReLUImpl",
                                                "torch::nn::PReLUImpl",
                                                "torch::nn::ELUImpl",
                                                "torch::nn::GELUImpl",
                                                "torch::nn::SiLUImpl",
                                                "torch::nn::MishImpl",
                                                "torch::nn::SoftplusImpl",
                                                "torch::nn::SigmoidImpl",
                                                "torch::nn::TanhImpl",
                                                "offgrid::nn::RMSNormImpl",
                                                "offgrid::nn::GatedMlpImpl",
                                                "offgrid::models::DecoderLayerImpl"};
  const std::string type = c10::demangle(typeid(module).name());
  const bool is_users = !type.starts_with("torch::nn::") && !type.starts_with("offgrid::nn::") &&
                        !type.starts_with("offgrid::models::");
  const auto* norm = dynamic_cast<const torch::nn::LayerNormImpl*>(&module);
  return is_users || kinds.contains(type) || is_one_by_one<1, torch::nn::Conv1dImpl>(module) ||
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
              module.name(), ", which would take one process's part for the whole sample");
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
                       train::halo_exchange};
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
