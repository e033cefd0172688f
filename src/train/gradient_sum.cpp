#include "train/gradient_sum.h"

#include <algorithm>
#include <map>

#include <ATen/EmptyTensor.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>
#include <torch/csrc/autograd/variable.h>

#include "train/tied.h"

namespace offgrid::train {
namespace {

using at::Tensor;
using torch::autograd::Node;
using torch::autograd::variable_list;

c10::Stream current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// Autograd gives both terms of a sum views of one gradient, but their sums over the processes may
// differ.
void separate_gradients(const std::vector<Tensor>& parameters) {
  std::multimap<const char*, const Tensor*> by_address;
  for (const Tensor& parameter : parameters) {
    if (const Tensor& gradient = parameter.grad(); gradient.defined() && gradient.has_storage()) {
      by_address.emplace(static_cast<const char*>(gradient.const_data_ptr()), &parameter);
    }
  }
  const char* end = nullptr;
  for (const auto& [begin, parameter] : by_address) {
    Tensor& gradient = parameter->mutable_grad();
    if (std::less()(begin, end)) {
      gradient = gradient.clone();
    } else {
      end = begin + at::detail::computeStorageNbytes(gradient.sizes(), gradient.strides(),
                                                     gradient.itemsize());
    }
  }
}

}  // namespace

GradientSum::GradientSum(Communicator& members, const std::vector<Tensor>& parameters,
                         double weight)
    : members_(&members), weight_(weight), parameters_(without_repeats(parameters)) {
  members.check_agreement("DataParallel on the gradients of " + summary_of(parameters_));
  std::erase_if(parameters_, [](const Tensor& parameter) { return !parameter.requires_grad(); });
  std::ranges::reverse(parameters_);
  buckets_ = buckets_of(parameters_);
  has_gradient_.resize(parameters_.size());
  is_final_.resize(parameters_.size());
  for (const Tensor& parameter : parameters_) {
    written_.emplace_back(parameter.device().type());
  }
}

void GradientSum::overlap_with_backward(const Tensor& loss) {
  using Accumulator = decltype(torch::autograd::impl::grad_accumulator(loss));
  std::vector<std::pair<Accumulator, uintptr_t>> hooks;
  std::vector<Node*> accumulators;
  const auto unhook = c10::make_scope_exit([&] {
    for (const auto& [accumulator, key] : hooks) {
      accumulator->del_post_hook(key);
    }
  });
  for (size_t i = 0; i < parameters_.size(); ++i) {
    TORCH_CHECK(parameters_[i].is_leaf(), "DataParallel: the parameter of shape ",
                parameters_[i].sizes(), " is the result of an op, so it gets no gradient");
    const Accumulator accumulator = torch::autograd::impl::grad_accumulator(parameters_[i]);
    accumulators.push_back(accumulator.get());
    const auto hook = [&, i](const variable_list& outputs, const variable_list& /*inputs*/) {
      accumulated(i, accumulators);
      return outputs;
    };
    hooks.emplace_back(
        accumulator,
        accumulator->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(hook)));
  }
  weigh_first(loss).backward();
}

// A model's collectives carry gradients to processes with other weights, so the weight comes before
// the pass. The division by the size stays after it, so that float16 does not underflow.
Tensor GradientSum::weigh_first(const Tensor& loss) {
  const double usual = 1 / static_cast<double>(members_->size());
  const double relative = std::exchange(weight_, usual) / usual;
  if (relative == 1) {
    return loss;
  }
  separate_gradients(parameters_);
  for (const Tensor& parameter : parameters_) {
    if (parameter.grad().defined()) {
      parameter.grad().detach().mul_(relative);
    }
  }
  const at::AutoGradMode recording(true);
  return loss * relative;
}

void GradientSum::accumulated(size_t parameter, const std::vector<Node*>& accumulators) {
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK(!is_final_[parameter], "DataParallel: the gradient of shape ",
              parameters_[parameter].sizes(),
              " changed after it was final, as when one backward pass runs inside another. Use "
              "checkpoint_activations, or backward and then average_gradients");
  mark_final(parameter);
  // A parameter that the loss does not use would hold up all buckets from its own on.
  if (!std::exchange(has_begun_, true)) {
    const auto* graph = torch::autograd::get_current_graph_task_nodes_in_graph();
    for (size_t i = 0; i < parameters_.size(); ++i) {
      if (!graph->contains(accumulators[i])) {
        mark_final(i);
      }
    }
  }
  while (sent_ < buckets_.size() && is_final_[buckets_[sent_][final_in_next_]]) {
    if (++final_in_next_ == buckets_[sent_].size()) {
      final_in_next_ = 0;
      send_next();
    }
  }
}

void GradientSum::mark_final(size_t parameter) {
  is_final_[parameter] = true;
  if (const at::Device device = parameters_[parameter].device(); !device.is_cpu()) {
    written_[parameter].record(current_stream(device));
  }
}

void GradientSum::send_next() {
  const at::NoGradGuard no_gradient;
  for (const size_t i : buckets_[sent_]) {
    const Tensor& parameter = parameters_[i];
    if (written_[i].was_marked_for_recording()) {
      written_[i].block(current_stream(parameter.device()));
    }
    has_gradient_[i] = parameter.grad().defined() ? 1 : 0;
    if (has_gradient_[i] == 0) {
      parameter.mutable_grad() = at::zeros_like(parameter);
    }
    TORCH_CHECK(parameter.grad().layout() == at::kStrided, "DataParallel: the gradient of shape ",
                parameter.sizes(), " is sparse");
  }
  const Tensor flat = flat_copy(gradients_in(sent_), members_->device()).mul_(weight_);
  in_flight_.push_back({sent_++, flat, members_->start_sum(flat)});
}

std::vector<Tensor> GradientSum::gradients_in(size_t bucket) const {
  std::vector<Tensor> gradients;
  for (const size_t i : buckets_[bucket]) {
    gradients.push_back(parameters_[i].grad());
  }
  return gradients;
}

void GradientSum::receive_oldest() {
  const at::NoGradGuard no_gradient;
  const auto& [bucket, flat, work] = in_flight_.front();
  members_->wait(work);
  if (!flat.is_cpu()) {
    flat.record_stream(current_stream(flat.device()));  // it was made on the backward pass's stream
  }
  write_back(flat, gradients_in(bucket));
  in_flight_.pop_front();
}

void GradientSum::finish() {
  separate_gradients(parameters_);
  while (sent_ < buckets_.size()) {
    send_next();
    if (in_flight_.size() > 1) {  // so that the copies take no more memory from here on
      receive_oldest();
    }
  }
  while (!in_flight_.empty()) {
    receive_oldest();
  }
}

void GradientSum::drop_unused() {
  if (parameters_.empty()) {
    return;
  }
  // Only a process that lacks a gradient needs to wait for its device.
  const bool has_all = std::ranges::min(has_gradient_) == 1;
  const Tensor holders =
      has_all ? at::ones({std::ssize(parameters_)}, at::device(members_->device()).dtype(at::kInt))
              : at::tensor(has_gradient_, at::kInt).to(members_->device());
  members_->wait(members_->start_sum(holders));
  const Tensor found = has_all ? Tensor() : holders.cpu();
  for (size_t i = 0; !has_all && i < parameters_.size(); ++i) {
    if (found.const_data_ptr<int>()[i] == 0) {
      parameters_[i].mutable_grad().reset();
    }
  }
}

}  // namespace offgrid::train
