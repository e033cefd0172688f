#include "common/shared_batch.h"

#include <memory>
#include <utility>

#include <ATen/ATen.h>

#include "offgrid/nn/shared_statistics.h"
#include "offgrid/train/data_order.h"
#include "offgrid/train/weights.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

// The loop weighs a process's gradients by its share after the backward pass, but a gradient that
// crosses to another process needs its sender's weight. So the loss gets that weight first, and the
// parameters' gradients lose it again.
void weigh_before_backward(Task& task, int64_t processes) {
  const auto weight = std::make_shared<double>(1);
  for (const Tensor& parameter : train::unique_parameters(*task.model)) {
    if (parameter.requires_grad()) {
      parameter.register_hook([weight](const Tensor& gradient) { return gradient / *weight; });
    }
  }
  const double usual_share =
      static_cast<double>(std::min(task.batch_size, task.samples)) / static_cast<double>(processes);
  task.loss = [=, unweighted = std::move(task.loss)](const Tensor& members, int64_t step) {
    *weight = static_cast<double>(members.numel()) / usual_share;
    Tensor loss = unweighted(members, step);
    loss.register_hook([weight](const Tensor& gradient) { return gradient * *weight; });
    return loss;
  };
}

}  // namespace

Task with_shared_batch(const Trainer& trainer, Task task) {
  const train::ProcessGroup& group = trainer.batch_group();
  nn::share_batch_statistics(*task.model, group);
  if (group.size() > 1) {
    weigh_before_backward(task, group.size());
    // A graph keeps the numbers of its collectives, so all processes must capture the same step.
    // Each captures when its own share has a new size.
    if (task.samples % train::DataOrder(task.samples, task.batch_size, 0).steps_per_epoch() != 0) {
      task.steady_from.reset();
    }
  }
  return task;
}

Tensor mean_over_processes(const Trainer& trainer, const Tensor& sum, const Tensor& count) {
  const Tensor totals = train::all_reduce(at::stack({sum, count}), trainer.batch_group());
  return totals[0] / totals[1];
}

}  // namespace offgrid::examples
