#include "train_points/model.h"

#include <utility>

#include <ATen/ATen.h>

#include "offgrid/io/point_cloud.h"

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

void write_labelled_ply(const std::filesystem::path& path, const Tensor& xyz,
                        const Tensor& labels) {
  const Tensor palette = at::tensor({214, 39,  40,  31,  119, 180, 44,  160, 44,  255, 127, 14,
                                     148, 103, 189, 140, 86,  75,  120, 120, 120, 210, 200, 170})
                             .to(at::kByte)
                             .view({-1, 3});
  io::write_ply(path, xyz, palette.index({labels.cpu() % palette.size(0)}));
}

}  // namespace offgrid::examples
