#include "offgrid/ops/voxelize.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include <ATen/ATen.h>

#include "core/checks.h"
#include "core/launch.h"
#include "core/op.h"
#include "segment/primitives.h"
#include "voxels/key_kernels.h"
#include "voxels/voxels.h"

namespace offgrid::voxels {
namespace {

using at::Tensor;
using Doubles = at::ArrayRef<double>;

void check_points(std::string_view op, const Tensor& points, const Tensor& counts) {
  core::check_floating(op, "points", points);
  TORCH_CHECK(points.dim() == 2 && core::fixed_size(points, 1) >= kAxes, op,
              ": points must be [N, 3 or more], but have shape ", points.sym_sizes());
  core::check_index(op, "counts", counts);
  core::check_one_dimensional(op, "counts", counts);
  core::check_same_device(op, "counts", counts, "points", points);
  TORCH_CHECK(core::fixed_size(counts, 0) > 0 || core::agree(points.sym_size(0), 0), op,
              ": counts is empty, but there are ", points.sym_size(0), " rows");
}

std::vector<int64_t> shape_of(std::string_view op, const ops::VoxelGrid& grid) {
  std::vector<int64_t> shape;
  for (int a = kAxes - 1; a >= 0; --a) {
    const double size = grid.vsize_xyz.at(a);
    const double cells =
        std::nearbyint((grid.coors_range_xyz.at(a + kAxes) - grid.coors_range_xyz.at(a)) / size);
    TORCH_CHECK(static_cast<float>(size) > 0 && cells >= 1 && cells <= 0x1p31, op,
                ": vsize_xyz must be positive, and give each axis of coors_range_xyz 1 to 2^31 "
                "cells, but they are ",
                Doubles(grid.vsize_xyz), " and ", Doubles(grid.coors_range_xyz));
    shape.push_back(static_cast<int64_t>(cells));
  }
  return shape;
}

Tensor launch_point_keys(const Tensor& points, const Tensor& counts, at::IntArrayRef grid,
                         Doubles low, Doubles cell_size, std::string_view op) {
  core::Launch launch(op, points.device());
  Tensor keys = core::allocate({points.sym_size(0)}, at::kLong, points.device());
  if (!points.is_meta()) {
    const int rows = checked_rows(op, "points", points.size(0));
    const Tensor xyz = points.scalar_type() == at::kFloat && points.stride(1) == 1
                           ? points
                           : points.narrow(1, 0, kAxes).to(at::kFloat).contiguous();
    const Tensor ends = counts.cumsum(0, at::kLong);
    PointKeys body{.points = xyz.const_data_ptr<float>(),
                   .rows = rows,
                   .row_stride = xyz.stride(0),
                   .clouds = {.ends = ends.const_data_ptr<int64_t>(), .clouds = ends.numel()},
                   .grid = checked_grid(op, grid),
                   .keys = core::output_as<uint64_t>(keys)};
    for (int a = 0; a < kAxes; ++a) {
      body.low[a] = static_cast<float>(low[a]);
      body.cell_size[a] = static_cast<float>(cell_size[a]);
    }
    launch(kernel::ForEach<PointKeys>{std::max<int64_t>(rows, ends.numel()), body, /*cost=*/16});
  }
  return keys;
}

ops::Voxels voxelize(std::string_view op, const Tensor& points, const Tensor& counts,
                     const ops::VoxelGrid& cells) {
  check_points(op, points, counts);
  const GridSizes grid = grid_sizes(core::fixed_size(counts, 0), shape_of(op, cells));
  const Tensor keys = core::below<launch_point_keys>(points, counts, grid,
                                                     Doubles(cells.coors_range_xyz).slice(0, kAxes),
                                                     Doubles(cells.vsize_xyz), op);
  return voxels_of(group_keys(op, keys, grid));
}

// The voxels of `all` that are among the first `limit` of their cloud, by their first points.
ops::Voxels first_voxels(std::string_view op, const ops::Voxels& all, int64_t limit) {
  const Tensor by_first_point = all.order.index_select(0, all.indptr.slice(0, 0, -1)).argsort();
  const Tensor clouds = all.indices.select(1, 0).index_select(0, by_first_point);
  const Tensor numbers = at::arange(clouds.sym_numel(), all.indptr.options());
  const Tensor kept =
      by_first_point.masked_select(numbers - at::searchsorted(clouds, clouds) < limit);
  const SymInt count = kept.sym_numel();
  // One more group holds the dropped points, which the id -1 finds at the end of this list.
  const Tensor ids = at::full_like(all.indptr, count)
                         .index_copy_(0, kept, at::arange(count, kept.options()))
                         .index({all.voxel_id});
  const segment::Grouping groups =
      segment::with_indptr({.op = op, .rows = ids.sym_numel(), .groups = count + 1, .index = ids});
  return {.indices = all.indices.index_select(0, kept),
          .voxel_id = ids.masked_fill(ids == count, -1),
          .indptr = groups.indptr.slice(0, 0, -1),
          .order = groups.order};
}

ops::VoxelGrid grid_by_name(std::string_view op, Doubles vsize_xyz, Doubles coors_range_xyz) {
  ops::VoxelGrid grid{};
  TORCH_CHECK(vsize_xyz.size() == grid.vsize_xyz.size() &&
                  coors_range_xyz.size() == grid.coors_range_xyz.size(),
              op, ": vsize_xyz and coors_range_xyz must have 3 and 6 numbers, but are ", vsize_xyz,
              " and ", coors_range_xyz);
  std::ranges::copy(vsize_xyz, grid.vsize_xyz.begin());
  std::ranges::copy(coors_range_xyz, grid.coors_range_xyz.begin());
  return grid;
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<launch_point_keys>(
      library,
      "_point_keys(Tensor points, Tensor counts, int[] grid, float[] low, "
      "float[] cell_size, str op) -> Tensor");
  core::define_composite(
      library,
      "dynamic_voxelize(Tensor points, Tensor counts, float[] vsize_xyz, float[] coors_range_xyz) "
      "-> Tensor[]",
      [](const Tensor& points, const Tensor& counts, Doubles size, Doubles range) {
        return tensors_of(
            ops::dynamic_voxelize(points, counts, grid_by_name("dynamic_voxelize", size, range)));
      });
  core::define_composite(
      library,
      "point_to_voxel(Tensor points, Tensor counts, float[] vsize_xyz, float[] coors_range_xyz, "
      "int max_num_voxels, int max_num_points_per_voxel) -> Tensor[]",
      [](const Tensor& points, const Tensor& counts, Doubles size, Doubles range,
         int64_t max_voxels, int64_t max_points) {
        const ops::CappedVoxels result = ops::point_to_voxel(
            points, counts, {grid_by_name("point_to_voxel", size, range), max_voxels, max_points});
        return tensors_of(result, {result.voxels, result.num_points});
      });
  core::define_composite(library,
                         "voxel_grid_sample(Tensor points, Tensor counts, float grid_size, int? "
                         "part=None) -> Tensor[]",
                         [](const Tensor& points, const Tensor& counts, double grid_size,
                            std::optional<int64_t> part) {
                           const ops::SampledVoxels result =
                               ops::voxel_grid_sample(points, counts, {grid_size, part});
                           return tensors_of(result, result.pick);
                         });
}

}  // namespace
}  // namespace offgrid::voxels

namespace offgrid::ops {

using at::Tensor;

std::vector<int64_t> VoxelGrid::spatial_shape() const {
  return voxels::shape_of("VoxelGrid", *this);
}

Voxels dynamic_voxelize(const Tensor& points, const Tensor& counts, const VoxelGrid& grid) {
  return voxels::voxelize("dynamic_voxelize", points, counts, grid);
}

CappedVoxels point_to_voxel(const Tensor& points, const Tensor& counts,
                            const PointToVoxelOptions& options) {
  constexpr std::string_view kOp = "point_to_voxel";
  const int64_t slots = options.max_num_points_per_voxel;
  TORCH_CHECK(options.max_num_voxels >= 1 && slots >= 1, kOp,
              ": max_num_voxels and max_num_points_per_voxel must be positive, but are ",
              options.max_num_voxels, " and ", slots);
  const Voxels kept = voxels::first_voxels(kOp, voxels::voxelize(kOp, points, counts, options.grid),
                                           options.max_num_voxels);
  const SymInt count = kept.indices.sym_size(0);
  // Each point goes to its slot, or else to one spare row.
  const Tensor order = kept.order.to(at::kLong);
  const Tensor ids = kept.voxel_id.index_select(0, order);
  const Tensor ranks = at::arange(order.sym_numel(), order.options()) - kept.indptr.index({ids});
  const Tensor places = at::where((ids >= 0) & (ranks < slots), ids * slots + ranks, count * slots);
  const Tensor stored =
      points.new_zeros_symint({count * slots + 1, points.sym_size(1)})
          .index_put_({at::empty_like(places).index_copy_(0, order, places)}, points);
  return {kept, stored.slice(0, 0, -1).view_symint({count, slots, points.sym_size(1)}),
          kept.indptr.diff().clamp_max(slots).to(at::kInt)};
}

Tensor CappedVoxels::mean() const { return voxels.sum(1) / num_points.unsqueeze(1); }

SampledVoxels voxel_grid_sample(const Tensor& points, const Tensor& counts,
                                const GridSampleOptions& options) {
  constexpr std::string_view kOp = "voxel_grid_sample";
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  voxels::check_points(kOp, points, counts);
  TORCH_CHECK(options.grid_size > 0 && options.grid_size < kInfinity, kOp,
              ": grid_size must be positive and finite, but is ", options.grid_size);
  core::check_not_negative(kOp, "part", options.part.value_or(0));
  const int64_t rows = points.size(0);
  const Tensor sizes = counts.cpu().to(at::kLong);
  TORCH_CHECK(sizes.ge(0).all().item<bool>() && sizes.sum().item<int64_t>() == rows, kOp,
              ": counts must not be negative, and must add up to the ", rows,
              " rows, but add up to ", sizes.sum().item<int64_t>());

  // On CUDA, libtorch would multiply by the reciprocal of a plain number.
  const Tensor xyz = points.detach().narrow(1, 0, voxels::kAxes).to(at::kDouble);
  const Tensor is_dropped = xyz.isfinite().all(1, /*keepdim=*/true).logical_not_();
  Tensor cells =
      (xyz / xyz.new_full({1}, options.grid_size)).floor_().masked_fill_(is_dropped, kInfinity);
  const Tensor clouds =
      at::repeat_interleave(counts.to(at::kLong), /*output_size=*/std::optional(rows));
  const segment::Grouping by_cloud{.op = kOp,
                                   .rows = rows,
                                   .groups = counts.numel(),
                                   .indptr = at::constant_pad_nd(counts.cumsum(0), {1, 0})};
  cells -= segment::reduce(cells, by_cloud, {.reduce = "min"}).values.index_select(0, clouds);
  cells.masked_fill_(is_dropped, -1);

  const Tensor largest = at::constant_pad_nd(cells, {0, 0, 0, 1}).amax(0).cpu();
  TORCH_CHECK(largest.lt(0x1p31).all().item<bool>(), kOp,
              ": a cloud may span 2^31 cells, but one spans ", largest.max().item<double>() + 1,
              " of size ", options.grid_size);
  voxels::GridSizes grid{counts.numel()};
  for (int a = 0; a < voxels::kAxes; ++a) {
    grid.push_back(largest[a].item<int64_t>() + 1);
  }
  const Tensor indices = at::cat({clouds.unsqueeze(1), cells.to(at::kLong)}, 1);
  const Voxels found = voxels::voxels_of(
      voxels::group_keys(kOp, voxels::site_keys(kOp, indices, grid, /*drops=*/true).keys, grid));

  const Tensor members = found.indptr.diff();
  const Tensor number = options.part.has_value()
                            ? at::full_like(members, *options.part)
                            : at::randint_like(members, std::numeric_limits<int64_t>::max());
  const Tensor picked = found.indptr.slice(0, 0, -1) + number % members;
  return {found, found.order.index_select(0, picked).to(at::kLong)};
}

}  // namespace offgrid::ops
