#include <algorithm>

#include <c10/util/StringUtil.h>

#include "train/pending_load.h"

namespace offgrid::train {
namespace {

NamedTensors renamed(const NamedTensors& stored, const LoadOptions& options,
                     const std::string& source) {
  NamedTensors result;
  for (const auto& entry : stored) {
    std::string name = entry.first;
    const auto starts_name = [&](const std::string& prefix) { return name.starts_with(prefix); };
    if (std::ranges::any_of(options.skip, starts_name)) {
      continue;
    }
    const auto rule = std::ranges::find_if(
        options.rename, [&](const auto& pair) { return starts_name(pair.first); });
    if (rule != options.rename.end()) {
      name.replace(0, rule->first.size(), rule->second);
    }
    TORCH_CHECK(result.emplace(name, entry.second).second, source,
                ": renaming gives two tensors the name '", name, "'");
  }
  return result;
}

std::string describe(const at::Tensor& tensor) {
  return c10::str(tensor.scalar_type(), " ", tensor.sizes());
}

std::string listed(const char* heading, const std::vector<std::string>& entries) {
  return entries.empty() ? "" : c10::str("\n  ", heading, ": ", c10::Join(", ", entries));
}

}  // namespace

PendingLoad::PendingLoad(const torch::nn::Module& model, const NamedTensors& stored,
                         const LoadOptions& options, const std::string& source) {
  const NamedTensors own = state_dict(model);
  const NamedTensors given = renamed(stored, options, source);
  std::vector<std::string> misshapen;
  for (const auto& [name, tensor] : own) {
    const auto found = given.find(name);
    if (found == given.end()) {
      report_.missing.push_back(name);
    } else if (found->second.sizes() != tensor.sizes() ||
               found->second.is_floating_point() != tensor.is_floating_point()) {
      misshapen.push_back(
          c10::str(name, " (stored ", describe(found->second), ", needed ", describe(tensor), ")"));
    } else {
      copies_.emplace_back(tensor, found->second);
    }
  }
  for (const auto& [name, tensor] : given) {
    if (!own.contains(name)) {
      report_.unexpected.push_back(name);
    }
  }
  const bool names_agree = report_.missing.empty() && report_.unexpected.empty();
  TORCH_CHECK(misshapen.empty() && (names_agree || !options.strict), source,
              ": does not fit the model", listed("missing", report_.missing),
              listed("unexpected", report_.unexpected), listed("misshapen", misshapen));
}

LoadReport PendingLoad::apply() const {
  const at::NoGradGuard no_gradient;
  for (const auto& [to, from] : copies_) {
    to.copy_(from);
  }
  return report_;
}

NamedTensors state_dict(const torch::nn::Module& model) {
  NamedTensors state;
  for (const auto& items : {model.named_parameters(), model.named_buffers()}) {
    for (const auto& item : items) {
      state.emplace(item.key(), item.value().detach());
    }
  }
  return state;
}

void save_weights(const torch::nn::Module& model, const std::filesystem::path& path,
                  std::map<std::string, std::string> metadata) {
  io::write_safetensors(path, {.tensors = state_dict(model), .metadata = std::move(metadata)});
}

LoadReport load_state_dict(torch::nn::Module& model, const NamedTensors& stored,
                           const LoadOptions& options) {
  return PendingLoad(model, stored, options, "load_state_dict").apply();
}

LoadReport load_weights(torch::nn::Module& model, const std::filesystem::path& path,
                        const LoadOptions& options) {
  return PendingLoad(model, io::read_safetensors(path).tensors, options, path.string()).apply();
}

}  // namespace offgrid::train
