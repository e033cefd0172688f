#include "train_points/scene.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include <ATen/ATen.h>

#include "offgrid/ops/voxelize.h"

namespace offgrid::examples {

using at::Tensor;

TiledScene::TiledScene(const Tensor& xyz, double voxel_size)
    : xyz_(xyz.contiguous()), voxel_size_(voxel_size) {
  for (int64_t row = 0; row < points(); ++row) {
    rows_[tile_of(point(row))].push_back(row);
  }
}

// In voxels. Stray values stop where float64 still tells voxels apart.
TiledScene::Point TiledScene::point(int64_t row) const {
  constexpr double kFarthest = 0x1p44;
  const double* given = xyz_.const_data_ptr<double>() + 3 * row;
  Point scaled{};
  std::transform(given, given + 3, scaled.begin(), [&](double value) {
    return std::clamp(value / voxel_size_, -kFarthest, kFarthest);
  });
  return scaled;
}

TiledScene::Tile TiledScene::tile_of(const Point& point) {
  return {std::llround(std::floor(point[0] / kDiscRadius)),
          std::llround(std::floor(point[1] / kDiscRadius))};
}

std::vector<TiledScene::Tile> TiledScene::tiles() const {
  std::vector<Tile> tiles;
  tiles.reserve(rows_.size());
  for (const auto& entry : rows_) {
    tiles.push_back(entry.first);
  }
  return tiles;
}

Disc TiledScene::around_point(int64_t row) const { return around(point(row), tile_of(point(row))); }

Disc TiledScene::around_tile(Tile tile) const {
  return around({(static_cast<double>(tile.first) + 0.5) * kDiscRadius,
                 (static_cast<double>(tile.second) + 0.5) * kDiscRadius, 0},
                tile);
}

// Heights count from the median, and stop well within the 16 bits of a serialised coordinate.
Disc TiledScene::around(const Point& centre, Tile tile) const {
  constexpr double kHighest = 0x1p14;
  std::vector<int64_t> rows;
  std::vector<double> offsets;
  Disc disc;
  for (int i = 0; i < 9; ++i) {
    const auto found =
        rows_.find({tile.first + (i / 3 + 1) % 3 - 1, tile.second + (i + 1) % 3 - 1});
    if (found == rows_.end()) {
      continue;
    }
    for (const int64_t row : found->second) {
      const auto [x, y, z] = point(row);
      const std::array offset{x - centre[0], y - centre[1], z};
      if (offset[0] * offset[0] + offset[1] * offset[1] <= kDiscRadius * kDiscRadius) {
        rows.push_back(row);
        offsets.insert(offsets.end(), offset.begin(), offset.end());
      }
    }
    disc.own = i == 0 ? std::ssize(rows) : disc.own;
  }
  const Tensor xyz = at::from_blob(offsets.data(), {std::ssize(rows), 3}, at::kDouble);
  const Tensor heights = xyz.select(1, 2);
  heights.sub_(heights.slice(0, 0, std::nullopt, 1 + xyz.size(0) / 256).median())
      .clamp_(-kHighest, kHighest);
  disc.rows = at::tensor(rows);
  disc.xyz = xyz.to(at::kFloat);
  return disc;
}

double voxel_size_for(const Tensor& xyz) {
  constexpr int64_t kMostPoints = 200'000;
  // Those nearest to the middle, which keep the cloud's density.
  const Tensor centred = xyz - std::get<0>(xyz.median(0));
  const auto [distances, rows] = centred.norm(2, 1).topk(
      std::min(kMostPoints, (9 * xyz.size(0) + 9) / 10), 0, /*largest=*/false);
  const Tensor points = centred.index_select(0, rows);
  const auto voxels_at = [&](double size) {
    return ops::voxel_grid_sample(points, at::tensor({points.size(0)}),
                                  {.grid_size = size, .part = 0})
        .pick.numel();
  };
  auto large = distances.max().item<double>();
  if (large == 0) {
    return 1;
  }
  double small = large * 0x1p-16;
  const int64_t distinct = voxels_at(small);
  while (large > 1.01 * small) {
    const double middle = std::sqrt(small * large);
    (5 * voxels_at(middle) >= 4 * distinct ? small : large) = middle;
  }
  const double unit = std::pow(10, 1 - std::floor(std::log10(small)));
  return std::round(small * unit) / unit;
}

}  // namespace offgrid::examples
