#include "train_points/scene_model.h"

#include <numbers>
#include <utility>

#include <ATen/ATen.h>

#include "offgrid/models/point_transformer.h"
#include "offgrid/models/pointnext.h"
#include "offgrid/models/spunet.h"
#include "offgrid/nn/pointnet2.h"
#include "offgrid/ops/voxelize.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

constexpr int64_t kHeightFeatures = 6;
constexpr int64_t kVoxelFeatures = kHeightFeatures + 5;
constexpr int64_t kMostVoxelPoints = 1 << 17;  // of a part
constexpr int64_t kPartPoints = 24576;         // of each part, for the networks on points

// How far each point lies above the lowest points around it, within four reaches, and below the
// highest, within two. The networks see no other coordinates but offsets, so a slope or a scene's
// place does not mislead them.
Tensor height_features(const Tensor& xyz, const Tensor& part_of_point, int64_t parts) {
  constexpr int64_t kSide = 64;  // columns, which span a disc that is stretched by a third
  constexpr double kColumn = 4;
  const Tensor cell = (xyz.slice(1, 0, 2) / kColumn + kSide / 2).to(at::kLong).clamp_(0, kSide - 1);
  const Tensor column = (part_of_point * kSide + cell.select(1, 0)) * kSide + cell.select(1, 1);
  std::vector<Tensor> gaps;
  const auto add = [&](const Tensor& heights, std::initializer_list<int64_t> reaches) {
    const Tensor highest =
        xyz.new_full({parts * kSide * kSide}, -std::numeric_limits<float>::infinity())
            .scatter_reduce_(0, column, heights, "amax")
            .view({parts, 1, kSide, kSide});
    for (const int64_t reach : reaches) {
      const Tensor around =
          at::max_pool2d(at::max_pool2d(highest, {2 * reach + 1, 1}, 1, {reach, 0}),
                         {1, 2 * reach + 1}, 1, {0, reach});
      gaps.push_back(around.flatten().index_select(0, column) - heights);
    }
  };
  add(-xyz.select(1, 2), {0, 1, 4, 12});
  add(xyz.select(1, 2), {0, 2});
  return at::stack(gaps, 1).log1p_();
}

}  // namespace

void check_network_name(const std::string& name) {
  TORCH_CHECK(name == "spunet" || name == "ptv3" || name == "pointnext" || name == "pointnet2",
              "--model must be spunet, ptv3, pointnext or pointnet2, but is '", name, "'");
}

Tensor rotations(const Tensor& angles) {
  const Tensor zeros = at::zeros_like(angles);
  return at::stack({angles.cos(), angles.sin(), zeros, -angles.sin(), angles.cos(), zeros, zeros,
                    zeros, zeros + 1},
                   1)
      .view({-1, 3, 3});
}

SceneModel::SceneModel(SceneModelConfig config, at::Device device)
    : config_(std::move(config)), device_(device) {
  const int64_t classes = std::ssize(config_.classes);
  check_network_name(config_.network);
  if (config_.network == "spunet") {
    network_ =
        models::SpUNet(models::SpUNetConfig{.in_channels = kVoxelFeatures, .num_classes = classes})
            .ptr();
  } else if (config_.network == "ptv3") {
    network_ = models::PointTransformerSegmenter(
                   classes, models::PointTransformerV3Config{.in_channels = kVoxelFeatures})
                   .ptr();
  } else if (config_.network == "pointnext") {
    network_ = models::PointNext(
                   models::PointNextConfig{.in_channels = kHeightFeatures, .num_classes = classes})
                   .ptr();
  } else {
    network_ =
        nn::PointNet2Segmenter(nn::PointNet2SegmenterOptions(classes).in_channels(kHeightFeatures))
            .ptr();
  }
  network_->to(device);
}

bool SceneModel::takes_voxels() const {
  return config_.network == "spunet" || config_.network == "ptv3";
}

// Parts have one size, so the last goes round again through the first points.
std::vector<Tensor> SceneModel::parts_of(int64_t points) const {
  const int64_t size = takes_voxels() ? std::min(points, kMostVoxelPoints) : kPartPoints;
  const Tensor places = at::arange((points + size - 1) / size * size, at::kLong) % points;
  return at::randperm(points, at::kLong).index_select(0, places).split(size);
}

Tensor SceneModel::segment(const std::vector<Tensor>& parts, const Tensor& transforms) {
  std::vector<int64_t> sizes;
  sizes.reserve(parts.size());
  for (const Tensor& part : parts) {
    sizes.push_back(part.size(0));
  }
  const int64_t count = std::ssize(parts);
  const Tensor counts = at::tensor(sizes).to(device_);
  const Tensor given = at::cat(parts).to(device_);
  const Tensor part_of_point =
      at::repeat_interleave(counts, /*output_size=*/std::optional(given.size(0)));
  // No matrix product, which autocast or TF32 would round.
  const Tensor xyz =
      (given.unsqueeze(2) * transforms.to(device_, at::kFloat).index_select(0, part_of_point))
          .sum(1);
  const Tensor heights = height_features(xyz, part_of_point, count);
  if (takes_voxels()) {
    const ops::Voxels voxels = ops::voxel_grid_sample(xyz, counts, {.grid_size = 1, .part = 0});
    const Tensor members = voxels.indptr.diff().to(at::kFloat).unsqueeze(1);
    const Tensor features =
        at::cat({ops::voxel_pool(at::cat({heights, 2 * (xyz - xyz.floor()) - 1}, 1), voxels),
                 members.log(), at::ones_like(members)},
                1);
    auto* unet = network_->as<models::SpUNet>();
    return ops::voxel_unpool(
        unet != nullptr
            ? unet->forward(features, voxels.indices)
            : network_->as<models::PointTransformerSegmenter>()->forward(features, voxels.indices),
        voxels);
  }
  // Both networks' first balls have a radius of 0.1, which becomes 4 or 8 voxels.
  const Tensor points = xyz.view({count, -1, 3});
  const Tensor features = heights.view({count, -1, kHeightFeatures}).transpose(1, 2);
  auto* next = network_->as<models::PointNext>();
  return (next != nullptr ? next->forward(points / 40, features)
                          : network_->as<nn::PointNet2Segmenter>()->forward(points / 80, features))
      .transpose(1, 2)
      .flatten(0, 1);
}

Tensor SceneModel::label(const Tensor& xyz, int64_t votes) {
  constexpr int64_t kBatchPoints = 1 << 17;
  constexpr int64_t kBatchParts = 256;
  const TiledScene scene(xyz, config_.voxel_size);
  Tensor labels = at::empty({scene.points()}, at::kLong);
  std::vector<Tensor> parts;
  std::vector<Tensor> rows;  // -1 for the points of other tiles, which are only seen
  int64_t points = 0;
  const auto flush = [&] {
    Tensor sum = at::zeros({}, device_);
    for (int64_t vote = 0; vote < votes; ++vote) {
      const double angle =
          2 * std::numbers::pi * static_cast<double>(vote) / static_cast<double>(votes);
      sum = sum +
            segment(parts, rotations(at::full({std::ssize(parts)}, angle))).softmax(1, at::kFloat);
    }
    TORCH_CHECK(sum.isfinite().all().item<bool>(), "the network's output is not finite");
    const Tensor targets = at::cat(rows);
    const Tensor kept = (targets >= 0).nonzero().squeeze(1);
    // In order, since a point may be in two parts.
    const Tensor found = sum.argmax(1).cpu();
    for (const int64_t i : at::IntArrayRef(kept.const_data_ptr<int64_t>(), kept.numel())) {
      labels.mutable_data_ptr<int64_t>()[targets.const_data_ptr<int64_t>()[i]] =
          found.const_data_ptr<int64_t>()[i];
    }
    parts.clear();
    rows.clear();
    points = 0;
  };
  for (const TiledScene::Tile& tile : scene.tiles()) {
    const Disc disc = scene.around_tile(tile);
    disc.rows.slice(0, disc.own).fill_(-1);
    for (const Tensor& part : parts_of(disc.rows.numel())) {
      if (points >= kBatchPoints || std::ssize(parts) == kBatchParts) {
        flush();
      }
      parts.push_back(disc.xyz.index_select(0, part));
      rows.push_back(disc.rows.index_select(0, part));
      points += part.numel();
    }
  }
  flush();
  return labels;
}

}  // namespace offgrid::examples
