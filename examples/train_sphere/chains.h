// The forecasts that a stretch of time offers, and their fields.
#pragma once

#include "train_sphere/problem.h"

namespace offgrid::examples {

struct Chains {
  // int64 [chains, 1 + length]: a start among the data's times, and those that follow it --lead
  // apart. -1 is one that the stretch lacks.
  at::Tensor times;
  // float64 [channels]: the share of the area that has a value at both ends of a first step.
  at::Tensor coverage;
};

// Those with all of `length` steps.
Chains training_chains(const Problem& problem, int64_t length);
// Those with one step at least. They are shorter than `length` if none is that long.
Chains test_chains(const Problem& problem, int64_t length);

// Brings steps to the device: from a copy there, or from the files if they are not in memory.
class Archive {
 public:
  // `weather` must outlive this.
  Archive(const Weather& weather, at::Device device);

  [[nodiscard]] bool is_on_device() const { return resident_.defined(); }
  // Where the times for the next two must be.
  [[nodiscard]] at::Device index_device() const { return is_on_device() ? device_ : at::kCPU; }

  [[nodiscard]] at::Tensor fields(const at::Tensor& times) const;
  // As Weather::seconds.
  [[nodiscard]] at::Tensor seconds(const at::Tensor& times) const;

 private:
  const Weather* weather_;
  at::Device device_;
  at::Tensor resident_;
  at::Tensor seconds_;
};

}  // namespace offgrid::examples
