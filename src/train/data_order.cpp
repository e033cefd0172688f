#include "offgrid/train/data_order.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include <ATen/ops/tensor.h>

namespace offgrid::train {
namespace {

// A checkpoint outlives libraries, and neither randperm nor std::shuffle promises to keep its
// results. The standard fixes those of the engine and its seeding.
at::Tensor permutation(int64_t count, uint64_t seed, uint64_t epoch) {
  std::seed_seq words{seed, seed >> 32U, epoch};
  std::mt19937_64 random(words);
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (size_t left = order.size(); left > 1; --left) {
    std::swap(order[left - 1], order[random() % left]);
  }
  return at::tensor(order, at::kLong);
}

}  // namespace

DataOrder::DataOrder(int64_t samples, int64_t batch_size, int64_t seed)
    : samples_(samples), batch_size_(batch_size), seed_(seed) {
  TORCH_CHECK(samples > 0 && batch_size > 0,
              "DataOrder: samples and batch_size must be positive, but are ", samples, " and ",
              batch_size);
}

int64_t DataOrder::steps_per_epoch() const {
  const int64_t steps = (samples_ - 1) / batch_size_ + 1;
  return batch_size_ == 2 ? std::max<int64_t>(samples_ / 2, 1) : steps;
}

at::Tensor DataOrder::batch(int64_t step) {
  TORCH_CHECK(step >= 0, "DataOrder: step must not be negative, but is ", step);
  const int64_t steps = steps_per_epoch();
  if (epoch_ != step / steps) {
    shuffled_ = permutation(samples_, seed_, step / steps);
    epoch_ = step / steps;
  }
  const auto start = [&](int64_t i) {
    return i * (samples_ / steps) + std::min(i, samples_ % steps);
  };
  return shuffled_.slice(0, start(step % steps), start(step % steps + 1)).clone();
}

}  // namespace offgrid::train
