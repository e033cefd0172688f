#include <algorithm>
#include <limits>
#include <optional>
#include <set>

#include <c10/util/StringUtil.h>

#include "train/pending_load.h"
#include "train/prefix_hint.h"
#include "train/tied.h"

namespace offgrid::train {
namespace {

using at::Tensor;
using Names = std::vector<std::string>;

// None if the options leave it out.
std::optional<std::string> model_name(std::string name, const LoadOptions& options) {
  const auto starts_name = [&](const std::string& prefix) { return name.starts_with(prefix); };
  if (std::ranges::any_of(options.skip, starts_name) || !starts_name(options.prefix)) {
    return std::nullopt;
  }
  name.erase(0, options.prefix.size());
  const auto rule = std::ranges::find_if(options.rename,
                                         [&](const auto& pair) { return starts_name(pair.first); });
  if (rule != options.rename.end()) {
    name.replace(0, rule->first.size(), rule->second);
  }
  return name;
}

NamedTensors renamed(const NamedTensors& stored, const LoadOptions& options,
                     const std::string& source) {
  NamedTensors result;
  for (const auto& [stored_name, tensor] : stored) {
    if (const std::optional<std::string> name = model_name(stored_name, options)) {
      TORCH_CHECK(result.emplace(*name, tensor).second, source,
                  ": renaming gives two tensors the name '", *name, "'");
    }
  }
  return result;
}

bool is_integer(const Tensor& tensor) {
  return at::isIntegralType(tensor.scalar_type(), /*includeBool=*/true);
}

// Narrower floats are quantised, and mean nothing without their scales.
bool is_real(const Tensor& tensor) { return tensor.is_floating_point() && tensor.itemsize() > 1; }

// What to copy into `own`, or undefined if its dtype cannot stand for the stored values.
Tensor convertible(const std::string& name, const Tensor& stored, const Tensor& own,
                   bool is_buffer) {
  const at::ScalarType dtype = own.scalar_type();
  if (stored.scalar_type() == dtype || (stored.is_complex() && own.is_complex())) {
    return stored;
  }
  if (is_real(stored) && is_real(own)) {
    const bool may_overflow = dtype == at::kHalf || stored.scalar_type() == at::kDouble;
    return may_overflow && !stored.to(dtype).isinf().equal(stored.isinf()) ? Tensor() : stored;
  }
  if (!(is_real(stored) || is_integer(stored)) || !(is_real(own) || is_integer(own))) {
    return {};
  }
  // Module::to(dtype) casts integer buffers too. BatchNorm's count is none the worse for rounding.
  if (is_buffer && name.ends_with("num_batches_tracked")) {
    return dtype == at::kHalf
               ? stored.clamp_max(static_cast<float>(std::numeric_limits<at::Half>::max()))
               : stored;
  }
  const bool was_integer = is_integer(own) || (is_buffer && dtype != at::kFloat);
  const bool fits = is_integer(stored) && was_integer &&
                    stored.to(dtype).to(at::kDouble).equal(stored.to(at::kDouble));
  return fits ? stored : Tensor();
}

std::string describe(const Tensor& tensor) {
  return c10::str(tensor.scalar_type(), " ", tensor.sizes());
}

std::string listed(const char* heading, Names entries) {
  constexpr size_t kMaxListed = 6;
  if (entries.size() > kMaxListed + 1) {
    const size_t rest = entries.size() - kMaxListed;
    entries.resize(kMaxListed);
    entries.push_back(c10::str("and ", rest, " more"));
  }
  return entries.empty() ? "" : c10::str("\n  ", heading, ": ", c10::Join(", ", entries));
}

NamedShapes shapes_of(const NamedTensors& tensors) {
  NamedShapes shapes;
  for (const auto& [name, tensor] : tensors) {
    shapes.emplace(name, tensor.sizes().vec());
  }
  return shapes;
}

}  // namespace

PendingLoad::PendingLoad(const torch::nn::Module& model, const io::TensorFile& stored,
                         const LoadOptions& options, const std::string& source)
    : own_(state_dict(model)) {
  const auto buffers = model.named_buffers();
  std::set<std::string> unfilled;
  Names misshapen;
  Names mistyped;
  const auto take = [&](const std::string& name, const Tensor& given) {
    const Tensor& own = own_.at(name);
    // As in Python, a scalar may be stored as [1].
    const bool is_boxed = own.dim() == 0 && given.dim() == 1 && given.numel() == 1;
    const Tensor value = is_boxed ? given.squeeze(0) : given;
    const auto both = [&] {
      return c10::str(name, " (stored ", describe(value), ", needed ", describe(own), ")");
    };
    // Packed floats have no shape of their own to compare.
    if (value.sizes() != own.sizes() && value.scalar_type() != at::kBits8) {
      misshapen.push_back(both());
    } else if (const Tensor fit = convertible(name, value, own, buffers.contains(name));
               fit.defined() && fit.sizes() == own.sizes()) {
      values_.emplace(name, fit);
    } else {
      mistyped.push_back(both());
    }
  };
  NamedTensors unused = renamed(stored.tensors, options, source);
  for (const auto& [name, tensor] : own_) {
    if (const auto given = unused.extract(name)) {
      take(name, given.mapped());
    } else {
      unfilled.insert(name);
    }
  }
  // Python's save_model keeps one name of a tied weight, and maps the others to it in the metadata.
  TiedLoad tied = try_tied_load(own_, values_);
  const size_t named = values_.size();
  for (const auto& [alias, kept] : stored.metadata) {
    const std::optional<std::string> name = model_name(alias, options);
    if (name.has_value() && stored.tensors.contains(kept) &&
        std::ranges::count(tied.filled, *name) == 0 && unfilled.erase(*name) > 0) {
      take(*name, stored.tensors.at(kept));
      unused.erase(model_name(kept, options).value_or(*name));
    }
  }
  tied = values_.size() > named ? try_tied_load(own_, values_) : tied;
  for (const std::string& name : tied.filled) {
    unfilled.erase(name);
  }

  report_.missing.assign(unfilled.begin(), unfilled.end());
  for (const auto& [name, tensor] : unused) {
    report_.unexpected.push_back(name);
  }
  const bool names_agree = report_.missing.empty() && report_.unexpected.empty();
  const bool loads_nothing = values_.empty() && !own_.empty() && !stored.tensors.empty();
  // A prefix that finds as many tensors as a renaming did is still better, as it drops the rest.
  const bool has_only_extras = unfilled.empty() && !unused.empty() && !own_.empty() &&
                               options.prefix.empty() && !options.rename.empty();
  const size_t to_beat = own_.size() - (has_only_extras ? 1 : unfilled.size());
  TORCH_CHECK(misshapen.empty() && mistyped.empty() && tied.conflicts.empty() &&
                  (options.strict ? names_agree : !loads_nothing),
              source, ": does not fit the model", listed("missing", report_.missing),
              listed("unexpected", report_.unexpected), listed("misshapen", misshapen),
              listed("wrong dtype", mistyped),
              listed("tied in the model, but stored with different values", tied.conflicts),
              prefix_hint(shapes_of(own_), shapes_of(stored.tensors), to_beat));
}

LoadReport PendingLoad::apply() const {
  const at::NoGradGuard no_gradient;
  for (const auto& [name, value] : values_) {
    own_.at(name).copy_(value);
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

std::vector<Tensor> unique_parameters(const torch::nn::Module& model) {
  return without_repeats(model.parameters());
}

void save_weights(const torch::nn::Module& model, const std::filesystem::path& path,
                  std::map<std::string, std::string> metadata) {
  io::write_safetensors(path, {.tensors = state_dict(model), .metadata = std::move(metadata)});
}

LoadReport load_state_dict(torch::nn::Module& model, const NamedTensors& stored,
                           const LoadOptions& options) {
  return PendingLoad(model, {.tensors = stored}, options, "load_state_dict").apply();
}

LoadReport load_weights(torch::nn::Module& model, const std::filesystem::path& path,
                        const LoadOptions& options) {
  return PendingLoad(model, io::read_safetensors(path), options, path.string()).apply();
}

}  // namespace offgrid::train
