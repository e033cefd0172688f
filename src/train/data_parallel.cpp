#include "offgrid/train/data_parallel.h"

#include <ATen/ATen.h>

#include "offgrid/train/collectives.h"
#include "offgrid/train/weights.h"

#include "train/buckets.h"
#include "train/gradient_sum.h"
#include "train/tied.h"

namespace offgrid::train {

using at::Tensor;

DataParallel::DataParallel(const std::optional<Rendezvous>& rendezvous, at::Device device,
                           std::chrono::milliseconds timeout)
    : group_(rendezvous, device, timeout) {}

// On a communicator of their own, buckets never queue before the model's collectives.
DataParallel::DataParallel(const ProcessGroup& group) : group_(group.split(0)) {}

Tensor DataParallel::share(const Tensor& batch) const {
  const Share own = group_.share(batch.size(0));
  return batch.slice(0, own.begin, own.end);
}

void DataParallel::broadcast(torch::nn::Module& model) const {
  if (group_.communicator() == nullptr) {
    return;
  }
  std::vector<Tensor> state;
  for (const auto& [name, tensor] : state_dict(model)) {
    state.push_back(tensor);
  }
  group_.communicator()->check_agreement("DataParallel::broadcast on " + summary_of(state));
  broadcast_in_buckets(*group_.communicator(), state, 0);
}

void DataParallel::average_gradients(const std::vector<Tensor>& parameters,
                                     std::optional<double> weight) const {
  backward(Tensor(), parameters, weight);
}

void DataParallel::backward(const Tensor& loss, const std::vector<Tensor>& parameters,
                            std::optional<double> weight) const {
  sum_gradients(loss, parameters, weight, /*all_are_used=*/false);
}

bool DataParallel::sends_from_host() const {
  return group_.communicator() != nullptr && group_.communicator()->device().is_cpu();
}

void DataParallel::sum_gradients(const Tensor& loss, const std::vector<Tensor>& parameters,
                                 std::optional<double> weight, bool all_are_used) const {
  if (group_.communicator() == nullptr) {
    if (loss.defined()) {
      loss.backward();
    }
    if (weight.value_or(1) != 1) {
      for (const Tensor& parameter : without_repeats(parameters)) {
        if (parameter.requires_grad() && parameter.grad().defined()) {
          parameter.mutable_grad() = parameter.grad() * weight.value_or(1);
        }
      }
    }
    return;
  }
  GradientSum sum(*group_.communicator(), parameters,
                  weight.value_or(1 / static_cast<double>(size())));
  try {
    if (loss.defined()) {
      sum.overlap_with_backward(loss);
    }
    sum.finish();
    if (!all_are_used) {
      sum.drop_unused();
    }
  } catch (...) {
    group_.communicator()->abandon();
    throw;
  }
}

Tensor DataParallel::sum(const Tensor& values) const { return all_reduce(values.detach(), group_); }

}  // namespace offgrid::train
