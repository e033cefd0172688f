// Learning rates as functions of the step, which counts from 0. They have no state to save.
#pragma once

#include <cstdint>

#include <torch/optim/optimizer.h>

namespace offgrid::train {

/// (step + 1) / steps, and 1 from there on.
double warm_up(int64_t step, int64_t steps);

/// Half a cosine from 1 at step 0 to `floor` at `steps`, and `floor` from there on.
double cosine_decay(int64_t step, int64_t steps, double floor = 0);

/// The first for `warm_steps`, and then the second until `total_steps`.
double warm_cosine(int64_t step, int64_t warm_steps, int64_t total_steps, double floor = 0);

/// Of every parameter group.
void set_learning_rate(torch::optim::Optimizer& optimizer, double rate);

}  // namespace offgrid::train
