// The point clouds that the benchmark runs on.
#pragma once

#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace offgrid::bench {

struct CloudWorkload {
  std::string name;
  int64_t clouds;
  int64_t centres;
  double radius;
  int64_t slots;
  std::vector<int64_t> mlp;
};

// "object", "object2", "indoor" or "lidar".
CloudWorkload cloud_workload(const std::string& name);

// Points on surfaces in random order, and their sampled centres. Lidar scans are a stack, and the
// others a batch.
struct Scene {
  Scene(CloudWorkload workload_, at::Device device);

  [[nodiscard]] bool is_stack() const { return xyz_cnt.defined(); }

  // Each cloud's part of a tensor that has a row for each point, or for each centre.
  [[nodiscard]] std::vector<at::Tensor> split(const at::Tensor& values) const;

  // The inverse. In a stack, `counted` gives the tensor whose rows these are indices of.
  [[nodiscard]] at::Tensor join(std::vector<at::Tensor> parts,
                                const at::Tensor& counted = {}) const;

  // Standard normal, for the rows of `points`.
  [[nodiscard]] at::Tensor features(const at::Tensor& points, int64_t channels) const;

  [[nodiscard]] at::Tensor sample() const;

  CloudWorkload workload;
  std::vector<int64_t> sizes;
  at::Tensor xyz;
  at::Tensor xyz_cnt;
  at::Tensor centres;
  at::Tensor new_cnt;
};

}  // namespace offgrid::bench
