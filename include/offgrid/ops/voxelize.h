// From points to voxels, and back.
//
//   points  [N, F], floating, with x, y and z first. Clouds follow each other.
//   counts  int32 or int64 [B] on the same device: the rows of each cloud.
//
// A point with a coordinate that is not finite is dropped. The voxelisers wait for the device, and
// give the same result on every run and device.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

#include "offgrid/ops/sparse_conv.h"

namespace offgrid::ops {

/// The V occupied cells, and which points lie in each.
struct Voxels {
  at::Tensor indices;   ///< int32 [V, 4]: the cloud's number and the cell
  at::Tensor voxel_id;  ///< int64 [N]: each point's row of `indices`, or -1 if it was dropped
  /// Voxel v has the points order[indptr[v]] to order[indptr[v + 1] - 1], by ascending row.
  at::Tensor indptr;  ///< int64 [V + 1]
  at::Tensor order;   ///< int32 [N], with the dropped points last
};

/// An axis has round((max - min) / size) cells. A point's cell is floor((p - min) / size), all in
/// float32, and a point outside the grid is dropped.
struct VoxelGrid {
  std::array<double, 3> vsize_xyz;        ///< a cell's edges, in the unit of the points
  std::array<double, 6> coors_range_xyz;  ///< three minima, then three maxima

  /// The cells along z, y and x.
  [[nodiscard]] std::vector<int64_t> spatial_shape() const;
};

/// Every cell that holds a point, as (b, z, y, x) in raster order. With voxel_pool's mean, it is
/// OpenPCDet's DynamicMeanVFE.
Voxels dynamic_voxelize(const at::Tensor& points, const at::Tensor& counts, const VoxelGrid& grid);

/// For `point_to_voxel`. None has a default.
struct PointToVoxelOptions {
  VoxelGrid grid;                    ///< points outside it are dropped
  int64_t max_num_voxels;            ///< of each cloud
  int64_t max_num_points_per_voxel;  ///< P
};

/// Voxels that keep a copy of up to P of their points.
struct CappedVoxels : Voxels {
  at::Tensor voxels;      ///< [V, P, F]: the first points of each, padded with zeros
  at::Tensor num_points;  ///< int32 [V], at most P

  /// [V, F], over the stored points: OpenPCDet's MeanVFE.
  [[nodiscard]] at::Tensor mean() const;
};

/// spconv's PointToVoxel as it runs on a CPU. Voxels are (b, z, y, x), in the order of their first
/// points. Points that do not fit their voxel keep its id. `voxels` is differentiable.
CappedVoxels point_to_voxel(const at::Tensor& points, const at::Tensor& counts,
                            const PointToVoxelOptions& options);

/// For `voxel_grid_sample`.
struct GridSampleOptions {
  double grid_size;  ///< the edge of a cubic cell, in the unit of the points
  /// Picks each voxel's point number part mod count. By default, libtorch's generator draws one.
  std::optional<int64_t> part = std::nullopt;
};

/// Voxels with a point that stands for each.
struct SampledVoxels : Voxels {
  at::Tensor pick;  ///< int64 [V]: the row of one point of each voxel
};

/// Pointcept's GridSample. A cell is floor(p / grid_size) in float64, less the cloud's smallest on
/// each axis. Voxels are (b, x, y, z), in raster order.
SampledVoxels voxel_grid_sample(const at::Tensor& points, const at::Tensor& counts,
                                const GridSampleOptions& options);

/// From [N, ...] to [V, ...]. `reduce` is "mean", "sum", "min" or "max". It and the next are
/// differentiable, and repeat bit for bit.
at::Tensor voxel_pool(const at::Tensor& features, const Voxels& voxels,
                      std::string_view reduce = "mean");

/// From [V, ...] to [N, ...]. A dropped point gets zeros.
at::Tensor voxel_unpool(const at::Tensor& features, const Voxels& voxels);

}  // namespace offgrid::ops
