// What libtorch's optimisers keep for each parameter.
#pragma once

#include <torch/optim.h>

namespace offgrid::train {

// Calls visit(name, field, is_required) for each field, under the names that Python uses.
template <class State, class Visit>
void each_field(State& state, const Visit& visit) {
  if constexpr (requires { state.step(); }) {
    visit("step", state.step(), true);
  }
  if constexpr (requires { state.exp_avg(); }) {
    visit("exp_avg", state.exp_avg(), true);
    visit("exp_avg_sq", state.exp_avg_sq(), true);
    visit("max_exp_avg_sq", state.max_exp_avg_sq(), false);
  }
  if constexpr (requires { state.square_avg(); }) {
    visit("square_avg", state.square_avg(), true);
    visit("grad_avg", state.grad_avg(), false);
  }
  if constexpr (requires { state.momentum_buffer(); }) {
    visit("momentum_buffer", state.momentum_buffer(), false);
  }
  if constexpr (requires { state.sum(); }) {
    visit("sum", state.sum(), true);
  }
}

// Calls visit(name, a new state of the optimiser's kind).
template <class Visit>
void visit_kind(const torch::optim::Optimizer& optimizer, const Visit& visit) {
  if (dynamic_cast<const torch::optim::Adam*>(&optimizer) != nullptr) {
    visit("Adam", torch::optim::AdamParamState());
  } else if (dynamic_cast<const torch::optim::AdamW*>(&optimizer) != nullptr) {
    visit("AdamW", torch::optim::AdamWParamState());
  } else if (dynamic_cast<const torch::optim::SGD*>(&optimizer) != nullptr) {
    visit("SGD", torch::optim::SGDParamState());
  } else if (dynamic_cast<const torch::optim::RMSprop*>(&optimizer) != nullptr) {
    visit("RMSprop", torch::optim::RMSpropParamState());
  } else {
    TORCH_CHECK(dynamic_cast<const torch::optim::Adagrad*>(&optimizer) != nullptr,
                "checkpoint: the optimiser must be an Adam, AdamW, SGD, RMSprop or Adagrad");
    visit("Adagrad", torch::optim::AdagradParamState());
  }
}

}  // namespace offgrid::train
