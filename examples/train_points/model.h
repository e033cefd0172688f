// A PointNet++ on whole clouds, with all that it takes to build it again and to feed it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "offgrid/nn/pointnet2.h"

namespace offgrid::examples {

struct ModelConfig {
  bool segments = false;
  bool multi_scale = false;
  std::vector<std::string> classes;
  int64_t points = 0;  // of a shape that the classifier trained on
};

class PointModel {
 public:
  PointModel(ModelConfig config, at::Device device);

  // Logits for [shapes, points, 3] in the unit ball.
  at::Tensor classify(const at::Tensor& xyz);

  // Logits for each point of some scenes, which are [points, 3] in metres with z up.
  at::Tensor segment(const std::vector<at::Tensor>& scenes);

  [[nodiscard]] const ModelConfig& config() const { return config_; }
  [[nodiscard]] at::Device device() const { return device_; }
  [[nodiscard]] torch::nn::Module& network() const { return *network_; }

 private:
  ModelConfig config_;
  at::Device device_;
  std::shared_ptr<torch::nn::Module> network_;
};

constexpr int64_t kAveragedSteps = 10;  // which ends at the usual momentum

// Sets the momentum of every BatchNorm, for the next step.
void average_statistics(const torch::nn::Module& network, int64_t steps_done);

}  // namespace offgrid::examples
