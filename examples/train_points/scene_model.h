// One of four networks that segment scenes, with all that it takes to feed it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <torch/nn/module.h>

#include "train_points/scene.h"

namespace offgrid::examples {

struct SceneModelConfig {
  std::string network;  // spunet, ptv3, pointnext or pointnet2
  double voxel_size = 0;
  std::vector<std::string> classes;
};

void check_network_name(const std::string& name);

class SceneModel {
 public:
  SceneModel(SceneModelConfig config, at::Device device);

  // Which of a disc's points the network takes together, in a random order. Between them the parts
  // have every point.
  [[nodiscard]] std::vector<at::Tensor> parts_of(int64_t points) const;

  // The logits of each point of some parts of discs. `transforms` [parts, 3, 3] first multiply
  // their rows from the right, and must not stretch them by more than a quarter.
  at::Tensor segment(const std::vector<at::Tensor>& parts, const at::Tensor& transforms);

  // Each point's class, by the mean probability over `votes` rotations. Beside the scene itself, it
  // holds a few discs at a time.
  at::Tensor label(const at::Tensor& xyz, int64_t votes);

  [[nodiscard]] const SceneModelConfig& config() const { return config_; }
  [[nodiscard]] at::Device device() const { return device_; }
  [[nodiscard]] torch::nn::Module& network() const { return *network_; }

 private:
  [[nodiscard]] bool takes_voxels() const;

  SceneModelConfig config_;
  at::Device device_;
  std::shared_ptr<torch::nn::Module> network_;
};

// [count, 3, 3], about the vertical.
at::Tensor rotations(const at::Tensor& angles);

}  // namespace offgrid::examples
