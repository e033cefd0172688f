// A cloud of any size, from which networks take discs.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

namespace offgrid::examples {

// Of a disc, in voxels. It is also the side of a tile.
constexpr double kDiscRadius = 96;

// The points within kDiscRadius of a vertical line.
struct Disc {
  at::Tensor rows;  // int64, of the scene
  at::Tensor xyz;   // float32, in voxels from the disc's centre
  int64_t own = 0;  // so many of the first points lie in the centre's tile
};

// The points are sorted into square tiles, so a disc costs no more than the nine that it can touch.
class TiledScene {
 public:
  using Tile = std::pair<int64_t, int64_t>;

  // `xyz` is finite float64 [N, 3] on the CPU, with z up.
  TiledScene(const at::Tensor& xyz, double voxel_size);

  [[nodiscard]] int64_t points() const { return xyz_.size(0); }
  [[nodiscard]] std::vector<Tile> tiles() const;

  [[nodiscard]] Disc around_point(int64_t row) const;
  // It holds the whole tile.
  [[nodiscard]] Disc around_tile(Tile tile) const;

 private:
  using Point = std::array<double, 3>;

  [[nodiscard]] Point point(int64_t row) const;
  [[nodiscard]] static Tile tile_of(const Point& point);
  [[nodiscard]] Disc around(const Point& centre, Tile tile) const;

  at::Tensor xyz_;
  double voxel_size_;
  std::map<Tile, std::vector<int64_t>> rows_;
};

// A size at which about four points in five have a voxel to themselves, to two digits.
double voxel_size_for(const at::Tensor& xyz);

}  // namespace offgrid::examples
