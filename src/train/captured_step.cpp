#include "offgrid/train/captured_step.h"

#include <utility>

namespace offgrid::train {

CapturedStep::CapturedStep(std::vector<at::Tensor> parameters, std::function<at::Tensor()> loss)
    : parameters_(std::move(parameters)), loss_(std::move(loss)) {
  TORCH_CHECK(!parameters_.empty(), "CapturedStep: there are no parameters");
}

at::Tensor CapturedStep::operator()() {
  if (!call_.has_value()) {
    call_.emplace(parameters_.front().device(), "CapturedStep");
  }
  (*call_)([&] {
    gradients_.clear();
    for (const at::Tensor& parameter : parameters_) {
      parameter.mutable_grad().reset();
    }
    const at::Tensor loss = loss_();
    loss.backward();
    result_ = loss.detach();
    for (const at::Tensor& parameter : parameters_) {
      gradients_.push_back(parameter.grad());
    }
  });
  // A replay writes into these, though the optimiser may have dropped them.
  for (size_t i = 0; i < parameters_.size(); ++i) {
    parameters_[i].mutable_grad() = gradients_[i];
  }
  return result_;
}

}  // namespace offgrid::train
