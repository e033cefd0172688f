#include "train/optimizer_state.h"

#include <map>
#include <type_traits>

#include <ATen/ATen.h>

#include "offgrid/train/sharded.h"

#include "train/optimizer_fields.h"

namespace offgrid::train {
namespace {

namespace optim = torch::optim;
using at::Tensor;

constexpr const char* kRates = "rates";

NamedTensors parameters_of(const optim::Optimizer& optimizer, const torch::nn::Module& model) {
  std::map<const void*, std::string> names;
  for (const auto& item : model.named_parameters()) {
    names.emplace(item.value().unsafeGetTensorImpl(), item.key());
  }
  NamedTensors parameters;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const Tensor& parameter : group.params()) {
      const auto name = names.find(parameter.unsafeGetTensorImpl());
      TORCH_CHECK(name != names.end(), "checkpoint: the optimiser has a parameter of shape ",
                  parameter.sizes(), " that is not the model's");
      parameters.emplace(name->second, parameter);
    }
  }
  return parameters;
}

// Takes the parameter's fields out of `stored`.
template <class State>
void fill(State& state, const std::string& name, const Tensor& parameter, NamedTensors& stored,
          const std::string& source) {
  each_field(state, [&](const char* field, auto& value, bool is_required) {
    constexpr bool kIsCount = std::is_integral_v<std::remove_reference_t<decltype(value)>>;
    const auto entry = stored.extract(name + "/" + field);
    TORCH_CHECK(!entry.empty() || !is_required, source, ": the optimiser's ", field, " of '", name,
                "' is missing");
    if (entry.empty()) {
      return;
    }
    TORCH_CHECK(entry.mapped().sizes() == (kIsCount ? at::IntArrayRef() : parameter.sizes()),
                source, ": the optimiser's ", field, " of '", name, "' has the wrong shape ",
                entry.mapped().sizes());
    if constexpr (kIsCount) {
      value = entry.mapped().template item<int64_t>();
    } else {
      value = at::empty_like(parameter).copy_(entry.mapped());
    }
  });
}

}  // namespace

std::string kind_of(const optim::Optimizer& optimizer) {
  std::string kind;
  visit_kind(optimizer, [&](const char* name, const auto& /*state*/) { kind = name; });
  return kind;
}

NamedTensors optimizer_state(const optim::Optimizer& optimizer, const torch::nn::Module& model) {
  if (const auto* shards = dynamic_cast<const OptimizerShards*>(&optimizer)) {
    shards->check_gathered();
  }
  std::vector<double> rates;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    rates.push_back(group.options().get_lr());
  }
  NamedTensors tensors{{kRates, at::tensor(rates, at::kDouble)}};
  visit_kind(optimizer, [&]<class State>(const char* /*kind*/, const State& /*fresh*/) {
    for (const auto& named : parameters_of(optimizer, model)) {
      const auto found = optimizer.state().find(named.second.unsafeGetTensorImpl());
      if (found == optimizer.state().end()) {
        continue;
      }
      each_field(dynamic_cast<State&>(*found->second), [&](const char* field, auto& value, bool) {
        if constexpr (std::is_integral_v<std::remove_reference_t<decltype(value)>>) {
          tensors[named.first + "/" + field] = at::scalar_tensor(value, at::kLong);
        } else if (value.defined()) {
          tensors[named.first + "/" + field] = value;
        }
      });
    }
  });
  return tensors;
}

PendingOptimizerLoad::PendingOptimizerLoad(const optim::Optimizer& optimizer,
                                           const torch::nn::Module& model, NamedTensors stored,
                                           const std::string& source)
    : rates_(stored[kRates]) {
  stored.erase(kRates);
  const int64_t groups = std::ssize(optimizer.param_groups());
  TORCH_CHECK(rates_.defined() && rates_.sizes() == at::IntArrayRef(groups), source,
              ": its optimiser has ", rates_.numel(), " parameter groups, but this one has ",
              groups);
  const auto* shards = dynamic_cast<const OptimizerShards*>(&optimizer);
  visit_kind(optimizer, [&]<class State>(const char* /*kind*/, const State& fresh) {
    for (const auto& [name, parameter] : parameters_of(optimizer, model)) {
      // A parameter that has had no gradient yet has no state.
      const auto first = stored.lower_bound(name + "/");
      if (first != stored.end() && first->first.starts_with(name + "/")) {
        auto state = std::make_unique<State>(fresh);
        fill(*state, name, parameter, stored, source);
        if (shards == nullptr || shards->may_own(parameter)) {
          states_.emplace_back(parameter.unsafeGetTensorImpl(), std::move(state));
        }
      }
    }
  });
  TORCH_CHECK(stored.empty(), source, ": its optimiser has the state '", stored.begin()->first,
              "', which this one has no place for");
}

void PendingOptimizerLoad::apply(optim::Optimizer& optimizer) && {
  optimizer.state().clear();
  for (auto& [parameter, state] : states_) {
    optimizer.state()[parameter] = std::move(state);
  }
  if (auto* shards = dynamic_cast<OptimizerShards*>(&optimizer)) {
    shards->keep_own_state();
  }
  for (int64_t i = 0; i < rates_.numel(); ++i) {
    optimizer.param_groups()[i].options().set_lr(rates_[i].item<double>());
  }
}

}  // namespace offgrid::train
