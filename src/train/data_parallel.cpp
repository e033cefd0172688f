#include "offgrid/train/data_parallel.h"

#include <ATen/ATen.h>

#include "offgrid/train/weights.h"

#include "train/buckets.h"
#include "train/gradient_sum.h"

namespace offgrid::train {

using at::Tensor;
using Tensors = std::vector<Tensor>;

DataParallel::DataParallel(const std::optional<Rendezvous>& rendezvous, at::Device device,
                           std::chrono::milliseconds timeout)
    : group_(rendezvous, device, timeout) {}

// Buckets and a model's own collectives may leave in another order on each process, so they cannot
// share a communicator.
DataParallel::DataParallel(const ProcessGroup& group) : group_(group.split(0)) {}

Tensor DataParallel::share(const Tensor& batch) const {
  const Share own = group_.share(batch.size(0));
  return batch.slice(0, own.begin, own.end);
}

void DataParallel::broadcast(torch::nn::Module& model) const {
  if (group_.communicator() == nullptr) {
    return;
  }
  Tensors state;
  for (const auto& [name, tensor] : state_dict(model)) {
    state.push_back(tensor);
  }
  broadcast_in_buckets(*group_.communicator(), state, 0);
}

void DataParallel::average_gradients(const Tensors& parameters,
                                     std::optional<double> weight) const {
  backward(Tensor(), parameters, weight);
}

void DataParallel::backward(const Tensor& loss, const Tensors& parameters,
                            std::optional<double> weight) const {
  if (group_.communicator() == nullptr) {
    if (loss.defined()) {
      loss.backward();
    }
    return;
  }
  GradientSum sum(*group_.communicator(), parameters,
                  weight.value_or(1 / static_cast<double>(size())));
  if (loss.defined()) {
    sum.overlap_with_backward(loss);
  }
  sum.finish();
}

Tensor DataParallel::sum(const Tensor& values) const {
  return group_.communicator() == nullptr ? values.detach().clone()
                                          : group_.communicator()->sum(values);
}

}  // namespace offgrid::train
