// An optimiser whose state is divided among the members of a process group.
#pragma once

#include <cstdint>
#include <functional>
#include <type_traits>
#include <unordered_map>
#include <utility>

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "offgrid/train/process_group.h"

namespace offgrid::train {

/// The part of Sharded that does not depend on the optimiser's kind.
class OptimizerShards {
 public:
  OptimizerShards(const OptimizerShards&) = delete;
  OptimizerShards& operator=(const OptimizerShards&) = delete;

  /// Every member must call this before rank 0 saves the optimiser. Rank 0 then holds the others'
  /// state on the CPU, until the next step.
  void gather_state();

  /// Throws unless this process has all of the state.
  void check_gathered() const;

  /// For load_checkpoint: drops the state that other members keep.
  void keep_own_state();
  /// False only if `parameter` has been given to another member.
  [[nodiscard]] bool may_own(const at::Tensor& parameter) const;

 protected:
  /// `optimizer` must outlive this.
  OptimizerShards(torch::optim::Optimizer& optimizer, ProcessGroup group);
  ~OptimizerShards() = default;

  /// Calls `step` with the gradients of other members' parameters hidden, and then exchanges the
  /// new values.
  void step_own(const std::function<void()>& step);

 private:
  void assign_owners();
  void check_members_agree();
  [[nodiscard]] int64_t owner_of(const at::Tensor& parameter) const;

  torch::optim::Optimizer* optimizer_;
  ProcessGroup group_;
  std::unordered_map<void*, int64_t> owners_;
  size_t compared_ = 0;  // parameters
  bool is_gathered_ = false;
};

/// Each parameter belongs whole to one member, which keeps its state, updates it, and sends it to
/// the others. All must have the same parameters and gradients, and call `step` together.
///
///     Sharded<FusedAdamW> optimizer(group, model->parameters(), AdamWOptions(1e-3));
///
/// Its checkpoints are those of `Base`, so they load on any number of processes.
template <class Base>
// NOLINTNEXTLINE(misc-multiple-inheritance): it must be a Base, and be found without knowing which
class Sharded : public Base, public OptimizerShards {
  static_assert(std::is_base_of_v<torch::optim::Adam, Base> ||
                    std::is_base_of_v<torch::optim::AdamW, Base> ||
                    std::is_base_of_v<torch::optim::SGD, Base> ||
                    std::is_base_of_v<torch::optim::RMSprop, Base> ||
                    std::is_base_of_v<torch::optim::Adagrad, Base>,
                "Sharded takes Adam, AdamW, SGD, RMSprop, Adagrad, or a class derived from one");

 public:
  /// The other arguments are those of `Base`.
  template <class... Arguments>
  explicit Sharded(const ProcessGroup& group, Arguments&&... arguments)
      : Base(std::forward<Arguments>(arguments)...), OptimizerShards(*this, group) {}

  /// Every member must call it. Afterwards all have the same parameters.
  at::Tensor step(torch::optim::Optimizer::LossClosure closure = nullptr) override {
    at::Tensor loss;
    if (closure != nullptr) {
      const at::AutoGradMode with_gradient(true);
      loss = closure();
    }
    step_own([this] { Base::step(); });
    return loss;
  }

  /// It throws unless `gather_state` came first.
  void save(torch::serialize::OutputArchive& archive) const override {
    check_gathered();
    Base::save(archive);
  }
};

}  // namespace offgrid::train
