#include "train_points/model.h"

#include <utility>

#include <ATen/ATen.h>

#include "offgrid/nn/sparse_conv.h"

namespace offgrid::examples {

using at::Tensor;

PointModel::PointModel(ModelConfig config, at::Device device)
    : config_(std::move(config)), device_(device) {
  const int64_t classes = std::ssize(config_.classes);
  if (config_.segments) {
    network_ = nn::PointNet2Segmenter(nn::PointNet2SegmenterOptions(classes).in_channels(1)).ptr();
  } else {
    network_ = nn::PointNet2Classifier(
                   nn::PointNet2ClassifierOptions(classes).multi_scale(config_.multi_scale))
                   .ptr();
  }
  network_->to(device);
}

Tensor PointModel::classify(const Tensor& xyz) {
  return network_->as<nn::PointNet2Classifier>()->forward(xyz.to(device_));
}

// A point's one feature is its height above the scene's lowest. The scene moves to the origin in
// its own dtype, so map coordinates keep their detail.
Tensor PointModel::segment(const std::vector<Tensor>& scenes) {
  std::vector<Tensor> moved;
  std::vector<int64_t> counts;
  for (const Tensor& scene : scenes) {
    moved.push_back(scene - scene.amin(0));
    counts.push_back(scene.size(0));
  }
  const Tensor xyz = at::cat(moved).to(device_, at::kFloat, /*non_blocking=*/true);
  return network_->as<nn::PointNet2Segmenter>()->forward_stacked(
      xyz, at::tensor(counts).to(device_, /*non_blocking=*/true), xyz.slice(1, 2));
}

// Running variances start at 1, far above those of small offsets, which a short run would keep.
void average_statistics(const torch::nn::Module& network, int64_t steps_done) {
  const double momentum = 1 / static_cast<double>(std::min(steps_done + 1, kAveragedSteps));
  for (const auto& module : network.modules(/*include_self=*/false)) {
    if (auto* norm = module->as<torch::nn::BatchNorm2d>()) {
      norm->options.momentum(momentum);
    } else if (auto* sparse = module->as<nn::SparseBatchNorm>()) {
      sparse->options.momentum(momentum);
    }
  }
}

}  // namespace offgrid::examples
