// Shuffled batches as a function of the step, so that a run can go on from any step.
#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

namespace offgrid::train {

/// Each epoch visits every sample once, in an order that depends only on the seed and the epoch.
/// Its batches differ in size by at most 1. They have at most `batch_size` samples, except that a
/// batch size of 2 gives one batch of 3 instead of a last one of 1, which BatchNorm could not take.
class DataOrder {
 public:
  /// Over the samples 0 to `samples` - 1. It does not draw from libtorch's generator.
  DataOrder(int64_t samples, int64_t batch_size, int64_t seed);

  /// The int64 numbers, on the CPU, of the samples in `step`, which counts from 0 over all epochs.
  at::Tensor batch(int64_t step);

  /// Epoch e starts at e times this step.
  [[nodiscard]] int64_t steps_per_epoch() const;
  /// @{
  /// The constructor's arguments, which a checkpoint records.
  [[nodiscard]] int64_t samples() const { return samples_; }
  [[nodiscard]] int64_t batch_size() const { return batch_size_; }
  [[nodiscard]] int64_t seed() const { return seed_; }
  /// @}

 private:
  int64_t samples_;
  int64_t batch_size_;
  int64_t seed_;
  int64_t epoch_ = -1;  // of `shuffled_`
  at::Tensor shuffled_;
};

}  // namespace offgrid::train
