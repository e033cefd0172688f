#include "offgrid/train/sharded.h"

#include <algorithm>
#include <type_traits>
#include <vector>

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include "offgrid/train/collectives.h"

#include "train/buckets.h"
#include "train/communicator.h"
#include "train/optimizer_fields.h"
#include "train/tied.h"

namespace offgrid::train {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;

Tensors parameters_in(const torch::optim::Optimizer& optimizer) {
  Tensors all;
  for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    all.insert(all.end(), group.params().begin(), group.params().end());
  }
  return without_repeats(std::move(all));
}

template <class Field>
constexpr bool kIsCount = std::is_integral_v<std::remove_reference_t<Field>>;

// From `owner` to rank 0. The first message says which fields there are, and holds the counts.
template <class State>
void send_state(const Communicator& members, int64_t owner, const Tensor& parameter,
                torch::optim::Optimizer& optimizer) {
  const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  const bool has_state = members.rank() == owner && found != optimizer.state().end();
  auto state = std::make_unique<State>(has_state ? dynamic_cast<State&>(*found->second) : State());
  std::vector<int64_t> own{has_state ? 1 : 0};
  each_field(*state, [&](const char* /*name*/, auto& field, bool /*is_required*/) {
    if constexpr (kIsCount<decltype(field)>) {
      own.push_back(has_state ? field : 0);
    } else {
      own.push_back(field.defined() ? 1 : 0);
    }
  });
  const Tensor header = members.sum(at::tensor(own));
  const auto* next = header.const_data_ptr<int64_t>();
  if (*next++ == 0) {
    return;
  }
  std::vector<int64_t> sent(members.size());
  std::vector<int64_t> received(members.size());
  sent[0] = has_state ? parameter.numel() : 0;
  received[owner] = members.rank() == 0 ? parameter.numel() : 0;
  each_field(*state, [&](const char* /*name*/, auto& field, bool /*is_required*/) {
    if constexpr (kIsCount<decltype(field)>) {
      field = *next++;
    } else if (*next++ != 0) {
      const Tensor values = members.exchange(
          has_state ? field.flatten().to(parameter.dtype()) : at::empty({0}, parameter.dtype()),
          sent, received);
      if (members.rank() == 0) {
        field = values.view(parameter.sizes());
      }
    }
  });
  if (members.rank() == 0) {
    optimizer.state()[parameter.unsafeGetTensorImpl()] = std::move(state);
  }
}

}  // namespace

OptimizerShards::OptimizerShards(torch::optim::Optimizer& optimizer, ProcessGroup group)
    : optimizer_(&optimizer), group_(std::move(group)) {
  keep_own_state();
}

// The largest first, each to the member that has the least. Parameters on one memory stay together,
// since each one's update must see the other's. Groups that are added later move no earlier owner.
void OptimizerShards::assign_owners() {
  Tensors parameters = parameters_in(*optimizer_);
  const auto is_assigned = [&](const Tensor& p) {
    return owners_.contains(p.unsafeGetTensorImpl());
  };
  if (std::ranges::all_of(parameters, is_assigned)) {
    return;
  }
  std::ranges::stable_sort(parameters, std::greater(), [&](const Tensor& parameter) {
    return std::pair(is_assigned(parameter), parameter.nbytes());
  });
  std::vector<size_t> loads(group_.size());
  std::unordered_map<const void*, int64_t> by_memory;
  for (const Tensor& parameter : parameters) {
    const int64_t choice = is_assigned(parameter) ? owner_of(parameter)
                                                  : std::ranges::min_element(loads) - loads.begin();
    const int64_t owner =
        by_memory.emplace(parameter.storage().unsafeGetStorageImpl(), choice).first->second;
    owners_.emplace(parameter.unsafeGetTensorImpl(), owner);
    loads[owner] += parameter.requires_grad() ? parameter.nbytes() : 0;
  }
}

int64_t OptimizerShards::owner_of(const Tensor& parameter) const {
  return owners_.at(parameter.unsafeGetTensorImpl());
}

bool OptimizerShards::may_own(const Tensor& parameter) const {
  return !owners_.contains(parameter.unsafeGetTensorImpl()) || owner_of(parameter) == group_.rank();
}

void OptimizerShards::keep_own_state() {
  assign_owners();
  for (const auto& [parameter, owner] : owners_) {
    if (owner != group_.rank()) {
      optimizer_->state().erase(parameter);
    }
  }
  is_gathered_ = group_.size() == 1;
}

// Parameters of one shape in another order differ only in their values.
void OptimizerShards::check_members_agree() {
  constexpr int64_t kSampled = 16;
  if (group_.communicator() == nullptr) {
    return;
  }
  const Tensors parameters = parameters_in(*optimizer_);
  group_.communicator()->check_agreement("Sharded::step on " + summary_of(parameters));
  if (std::exchange(compared_, parameters.size()) != parameters.size()) {
    Tensors samples;
    for (const Tensor& values : real_views(parameters)) {
      samples.push_back(values.flatten().slice(0, 0, kSampled).to(at::kCPU, at::kDouble));
    }
    check_same(at::cat(samples),
               "Sharded: all members need equal parameters, in the same order; broadcast the model "
               "before the first step",
               group_);
  }
}

void OptimizerShards::step_own(const std::function<void()>& step) {
  keep_own_state();
  check_members_agree();
  std::vector<Tensors> by_owner(group_.size());
  {
    // An optimiser passes over a parameter without a gradient.
    std::vector<std::pair<Tensor, Tensor>> hidden;
    const auto restore = c10::make_scope_exit([&] {
      for (const auto& [parameter, gradient] : hidden) {
        parameter.mutable_grad() = gradient;
      }
    });
    for (const Tensor& parameter : parameters_in(*optimizer_)) {
      if (parameter.requires_grad() || parameter.grad().defined()) {
        by_owner[owner_of(parameter)].push_back(parameter.detach());
      }
      if (!may_own(parameter)) {
        hidden.emplace_back(parameter, std::exchange(parameter.mutable_grad(), Tensor()));
      }
    }
    step();
  }
  for (int64_t owner = 0; group_.size() > 1 && owner < group_.size(); ++owner) {
    broadcast_in_buckets(*group_.communicator(), by_owner[owner], owner);
  }
}

void OptimizerShards::gather_state() {
  keep_own_state();
  if (group_.communicator() != nullptr) {
    group_.communicator()->check_agreement("Sharded::gather_state");
  }
  visit_kind(*optimizer_, [&]<class State>(const char* /*kind*/, const State& /*fresh*/) {
    for (const Tensor& parameter : parameters_in(*optimizer_)) {
      if (const int64_t owner = owner_of(parameter); owner != 0) {
        send_state<State>(*group_.communicator(), owner, parameter, *optimizer_);
      }
    }
  });
  is_gathered_ = group_.rank() == 0;
}

void OptimizerShards::check_gathered() const {
  TORCH_CHECK(is_gathered_, "rank ", group_.rank(),
              " has only its share of the optimiser's state. Call gather_state() in every process, "
              "and then save in rank 0");
}

}  // namespace offgrid::train
