// The point clouds that the benchmark runs on.
#pragma once

#include <string>
#include <vector>

#include "benchmark/rows.h"

namespace offgrid::bench {

// [points, 3], in metres: a furnished room, and a turn of a LiDAR with 64 rays.
at::Tensor room(int64_t points);
at::Tensor scan(int64_t azimuths);

struct CloudWorkload {
  std::string name;
  int64_t clouds;
  int64_t centres;
  double radius;
  int64_t slots;
  std::vector<int64_t> mlp;
  // A draw of the sweep sets these. Its rival on the CPU is libtorch too, and not the scan.
  int64_t nearest = 16;
  int64_t grouped_channels = 64;
  int64_t interpolated_channels = 128;
  bool has_scan_rival = true;
};

// "object", "object2", "indoor" or "lidar". A scale changes the number of objects, and the size of
// the other clouds.
CloudWorkload cloud_workload(const std::string& name, const Setting& setting);

// Points on surfaces in random order, and their sampled centres. Lidar scans are a stack, and the
// others a batch.
struct Scene {
  Scene(CloudWorkload workload_, const Setting& setting_);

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
  Setting setting;
  std::vector<int64_t> sizes;
  at::Tensor xyz;
  at::Tensor xyz_cnt;
  at::Tensor centres;
  at::Tensor new_cnt;
};

}  // namespace offgrid::bench
