#include "offgrid/train/captured_step.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace offgrid::train {

CapturedStep::CapturedStep(std::vector<at::Tensor> parameters, std::function<at::Tensor()> loss)
    : parameters_(std::move(parameters)), loss_(std::move(loss)) {
  TORCH_CHECK(!parameters_.empty(), "CapturedStep: there are no parameters");
}

CapturedStep::CapturedStep(std::vector<at::Tensor> parameters, std::function<at::Tensor()> loss,
                           const DataParallel& world, std::optional<double> weight)
    : CapturedStep(std::move(parameters), std::move(loss)) {
  world_ = &world;
  weight_ = weight;
}

void CapturedStep::backward(const at::Tensor& loss) {
  const bool is_recorded = parameters_.front().is_cuda();
  if (world_ == nullptr || (is_recorded && world_->sends_from_host())) {
    loss.backward();
  } else if (is_recorded && used_.has_value()) {
    world_->sum_gradients(loss, *used_, weight_, /*all_are_used=*/true);
  } else {
    world_->backward(loss, parameters_, weight_);
    std::ranges::copy_if(parameters_, std::back_inserter(used_.emplace()),
                         [](const at::Tensor& parameter) { return parameter.grad().defined(); });
  }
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
    backward(loss);
    result_ = loss.detach();
    for (const at::Tensor& parameter : parameters_) {
      gradients_.push_back(parameter.grad());
    }
  });
  // A replay writes into these, though the optimiser may have dropped them.
  for (size_t i = 0; i < parameters_.size(); ++i) {
    parameters_[i].mutable_grad() = gradients_[i];
  }
  if (world_ != nullptr && parameters_.front().is_cuda() && world_->sends_from_host()) {
    world_->average_gradients(parameters_, weight_);
  }
  return result_;
}

}  // namespace offgrid::train
