#include "train_points/model.h"

#include <utility>

#include <ATen/ATen.h>
#include <nlohmann/json.hpp>

#include "offgrid/io/point_cloud.h"
#include "offgrid/train/weights.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

constexpr const char* kFormatVersion = "1";
constexpr const char* kClassifier = "pointnet2_classifier";
constexpr const char* kSegmenter = "pointnet2_segmenter";

ModelConfig read_config(const std::string& file, std::map<std::string, std::string> metadata) {
  const std::string& model = metadata["model"];
  TORCH_CHECK(model == kClassifier || model == kSegmenter, file,
              ": was not written by train_points: its model is '", model, "'");
  TORCH_CHECK(metadata["format_version"] == kFormatVersion, file, ": has format_version '",
              metadata["format_version"], "', but this program reads ", kFormatVersion);
  try {
    const auto json = nlohmann::json::parse(metadata["config"]);
    ModelConfig config{.segments = model == kSegmenter,
                       .multi_scale = json.at("multi_scale"),
                       .classes = json.at("classes"),
                       .points = json.at("points")};
    TORCH_CHECK(!config.classes.empty() && (config.segments || config.points > 0), file,
                ": its config has no classes or no points");
    return config;
  } catch (const nlohmann::json::exception& error) {
    TORCH_CHECK(false, file, ": its config is malformed: ", error.what());
  }
}

}  // namespace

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

PointModel PointModel::load(const std::filesystem::path& path, at::Device device) {
  PointModel model(read_config(path, io::read_safetensors(path).metadata), device);
  train::load_weights(model.network(), path);
  return model;
}

void PointModel::save(const Trainer& trainer) const {
  trainer.save(*network_, name(),
               {{"multi_scale", config_.multi_scale},
                {"classes", config_.classes},
                {"points", config_.points}});
}

std::string PointModel::name() const { return config_.segments ? kSegmenter : kClassifier; }

Tensor PointModel::classify(const Tensor& xyz) {
  return network_->as<nn::PointNet2Classifier>()->forward(xyz.to(device_));
}

// A point's one feature is its height above the scene's lowest.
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
