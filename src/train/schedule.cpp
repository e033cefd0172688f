#include "offgrid/train/schedule.h"

#include <cmath>
#include <numbers>

namespace offgrid::train {
namespace {

double share_done(int64_t done, int64_t steps) {
  return done >= steps ? 1 : static_cast<double>(done) / static_cast<double>(steps);
}

void check_steps(const char* schedule, int64_t step, int64_t steps) {
  TORCH_CHECK(step >= 0 && steps >= 0, schedule, ": steps must not be negative, but this is step ",
              step, " of ", steps);
}

}  // namespace

double warm_up(int64_t step, int64_t steps) {
  check_steps("warm_up", step, steps);
  return share_done(step + 1, steps);
}

double cosine_decay(int64_t step, int64_t steps, double floor) {
  check_steps("cosine_decay", step, steps);
  return floor + (1 - floor) * (1 + std::cos(std::numbers::pi * share_done(step, steps))) / 2;
}

double warm_cosine(int64_t step, int64_t warm_steps, int64_t total_steps, double floor) {
  TORCH_CHECK(warm_steps >= 0 && warm_steps <= total_steps,
              "warm_cosine: warm_steps must be from 0 to total_steps, ", total_steps, ", but is ",
              warm_steps);
  return step < warm_steps ? warm_up(step, warm_steps)
                           : cosine_decay(step - warm_steps, total_steps - warm_steps, floor);
}

void set_learning_rate(torch::optim::Optimizer& optimizer, double rate) {
  for (torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    group.options().set_lr(rate);
  }
}

}  // namespace offgrid::train
