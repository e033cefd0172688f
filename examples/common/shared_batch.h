// Training in which one process's loss depends on the samples of the others.
#pragma once

#include "common/trainer.h"

namespace offgrid::examples {

// `task` with BatchNorm's statistics over the whole batch, so that several processes train as one
// does. Its loss is the mean over this process's samples, or the loss of the whole batch, which it
// may get from collectives on trainer.batch_group().
Task with_shared_batch(const Trainer& trainer, Task task);

// The sum of all processes' `sum`, divided by that of their `count`.
at::Tensor mean_over_processes(const Trainer& trainer, const at::Tensor& sum,
                               const at::Tensor& count);

}  // namespace offgrid::examples
