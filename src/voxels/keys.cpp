#include "voxels/keys.h"

#include <bit>
#include <tuple>

#include <c10/util/safe_numerics.h>

#include "core/checks.h"
#include "core/launch.h"
#include "core/op.h"
#include "voxels/key_kernels.h"

namespace offgrid::voxels {
namespace {

using at::Tensor;
using kernel::ForEach;

std::tuple<Tensor, Tensor> launch_site_keys(const Tensor& indices, at::IntArrayRef sizes,
                                            bool drops, std::string_view op) {
  const Grid grid = checked_grid(op, sizes);
  core::check_index(op, "indices", indices);
  core::check_shape(op, "indices", indices, {-1, 1 + grid.dims},
                    grid.dims == 2 ? "[V, 3]" : "[V, 4]");
  core::Launch launch(op, indices.device());
  const Tensor keys = core::allocate({indices.sym_size(0)}, at::kLong, indices.device());
  const Tensor is_unsorted = core::allocate({1}, at::kInt, indices.device()).zero_();
  if (core::has_values(keys)) {
    const int rows = checked_rows(op, "sites", keys.numel());
    const Tensor dense = indices.contiguous();
    launch(ForEach<SiteKeys>{rows,
                             {.indices = core::index_view(dense),
                              .grid = grid,
                              .drops = drops,
                              .keys = core::output_as<uint64_t>(keys),
                              .is_unsorted = core::output_as<int>(is_unsorted)},
                             /*cost=*/8});
  }
  return {keys, is_unsorted};
}

std::tuple<Tensor, Tensor> launch_sort(const Tensor& keys, at::IntArrayRef sizes, bool are_distinct,
                                       std::string_view op) {
  const uint64_t cells = checked_grid(op, sizes).cells();
  core::Launch launch(op, keys.device());
  const Tensor sorted = core::allocate(keys.sym_sizes(), at::kLong, keys.device());
  const Tensor order = core::allocate(keys.sym_sizes(), at::kInt, keys.device());
  if (core::has_values(keys)) {
    const SortKeysParams params{.keys = keys_of(keys),
                                .count = checked_rows(op, "rows", keys.numel()),
                                .bits = static_cast<int>(std::bit_width(cells)),
                                .sorted = core::output_as<uint64_t>(sorted),
                                .order = core::output_as<int>(order)};
    launch(params);
    if (are_distinct) {
      launch(ForEach<CheckDistinct>{
          params.count, {.sorted = params.sorted, .order = params.order, .limit = cells}});
    }
  }
  return {sorted, order};
}

Tensor launch_ranks(const Tensor& sorted, at::IntArrayRef sizes, std::string_view op) {
  core::Launch launch(op, sorted.device());
  Tensor ranks = core::allocate(sorted.sym_sizes(), at::kInt, sorted.device());
  if (core::has_values(sorted)) {
    launch(RankKeysParams{.sorted = keys_of(sorted),
                          .count = checked_rows(op, "rows", sorted.numel()),
                          .limit = checked_grid(op, sizes).cells(),
                          .ranks = core::output_as<int>(ranks)});
  }
  return ranks;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> launch_groups(const Tensor& sorted, const Tensor& order,
                                                         const Tensor& ranks, SymInt groups,
                                                         at::IntArrayRef sizes,
                                                         std::string_view op) {
  const Grid grid = checked_grid(op, sizes);
  const at::Device device = sorted.device();
  core::Launch launch(op, device);
  const Tensor keys = core::allocate({groups}, at::kLong, device);
  const Tensor indices = core::allocate({groups, 1 + grid.dims}, at::kInt, device);
  const Tensor indptr = core::allocate({groups + 1}, at::kLong, device);
  const Tensor group_of_row = core::allocate(sorted.sym_sizes(), at::kLong, device);
  if (!sorted.is_meta()) {
    launch(ForEach<FillGroups>{sorted.numel() + 1,
                               {.sorted = keys_of(sorted),
                                .order = order.const_data_ptr<int>(),
                                .ranks = ranks.const_data_ptr<int>(),
                                .count = sorted.numel(),
                                .groups = keys.numel(),
                                .grid = grid,
                                .keys = core::output_as<uint64_t>(keys),
                                .indices = core::output_as<int>(indices),
                                .indptr = core::output_as<int64_t>(indptr),
                                .group_of_row = core::output_as<int64_t>(group_of_row)},
                               /*cost=*/8});
  }
  return {keys, indices, indptr, group_of_row};
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<launch_site_keys>(
      library, "_site_keys(Tensor indices, int[] grid, bool drops, str op) -> (Tensor, Tensor)");
  core::define<launch_sort>(
      library,
      "_sort_keys(Tensor keys, int[] grid, bool are_distinct, str op) -> (Tensor, Tensor)");
  core::define<launch_ranks>(library, "_rank_keys(Tensor sorted, int[] grid, str op) -> Tensor");
  core::define<launch_groups>(
      library,
      "_group_keys(Tensor sorted, Tensor order, Tensor ranks, SymInt groups, "
      "int[] grid, str op) -> (Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace

GridSizes grid_sizes(int64_t batch_size, at::IntArrayRef spatial_shape) {
  GridSizes sizes{batch_size};
  sizes.insert(sizes.end(), spatial_shape.begin(), spatial_shape.end());
  return sizes;
}

Grid checked_grid(std::string_view op, at::IntArrayRef sizes) {
  const at::IntArrayRef shape = sizes.slice(1);
  TORCH_CHECK(shape.size() == 2 || shape.size() == 3, op,
              ": spatial_shape must have 2 or 3 axes, but is ", shape);
  TORCH_CHECK(kernel::in_range(sizes[0], kMaxRows + 2), op,
              ": batch_size must be 0 to 2^31, but is ", sizes[0]);
  Grid grid{.batch = sizes[0], .size = {1, 1, 1}, .dims = static_cast<int>(shape.size())};
  auto cells = static_cast<uint64_t>(grid.batch);
  bool overflows = false;
  for (int a = 0; a < grid.dims; ++a) {
    TORCH_CHECK(kernel::in_range(shape[a] - 1, kMaxRows + 1), op,
                ": each axis must have 1 to 2^31 cells, but the shape is ", shape);
    grid.size[a + kAxes - grid.dims] = shape[a];
    overflows |= c10::mul_overflows(cells, static_cast<uint64_t>(shape[a]), &cells);
  }
  TORCH_CHECK(!overflows && cells <= uint64_t{1} << 63U, op,
              ": the grids may have 2^63 cells in all, but there are ", grid.batch, " of shape ",
              shape);
  return grid;
}

int checked_rows(std::string_view op, std::string_view what, int64_t rows) {
  TORCH_CHECK(rows <= kMaxRows, op, ": there may be at most ", kMaxRows, " ", what,
              ", but there are ", rows);
  return static_cast<int>(rows);
}

const uint64_t* keys_of(const Tensor& keys) {
  TORCH_INTERNAL_ASSERT(keys.is_contiguous());
  return reinterpret_cast<const uint64_t*>(keys.const_data_ptr<int64_t>());
}

RowKeys site_keys(std::string_view op, const Tensor& indices, const GridSizes& grid, bool drops) {
  core::check_index(op, "indices", indices);
  auto [keys, is_unsorted] = core::below<launch_site_keys>(indices, grid, drops, op);
  return {.keys = std::move(keys), .is_unsorted = std::move(is_unsorted)};
}

SortedKeys sort_keys(std::string_view op, const Tensor& keys, const GridSizes& grid,
                     bool are_distinct) {
  auto [sorted, order] = core::below<launch_sort>(keys, grid, are_distinct, op);
  return {.keys = std::move(sorted), .order = std::move(order)};
}

KeyGroups group_keys(std::string_view op, const Tensor& keys, const GridSizes& grid) {
  const SortedKeys sorted = sort_keys(op, keys, grid, /*are_distinct=*/false);
  const Tensor ranks = core::below<launch_ranks>(sorted.keys, grid, op);
  TORCH_CHECK(!keys.is_meta(), op,
              ": the number of voxels depends on values, which Meta tensors lack");
  const SymInt groups = core::known_equal(keys.sym_numel(), 0)
                            ? 0
                            : core::read_size(op, ranks.slice(0, -1), 0, "the number of voxels");
  KeyGroups result{.order = sorted.order};
  std::tie(result.keys, result.indices, result.indptr, result.group_of_row) =
      core::below<launch_groups>(sorted.keys, sorted.order, ranks, groups, grid, op);
  return result;
}

}  // namespace offgrid::voxels
