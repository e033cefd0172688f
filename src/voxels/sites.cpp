#include "voxels/sites.h"

#include <utility>

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>

#include "core/checks.h"
#include "core/launch.h"

namespace offgrid::voxels {
namespace {

// Inference mode is left, since a later backward pass could not save its tensors.
std::shared_ptr<const SiteData> new_sites(const at::Tensor& indices, std::vector<int64_t> shape,
                                          int64_t batch_size, bool waits) {
  constexpr std::string_view kSitesOp = "Sites";
  const c10::InferenceMode normal_tensors(false);
  auto data = std::make_shared<SiteData>();
  data->keyed.grid = grid_sizes(batch_size, shape);
  data->spatial_shape = std::move(shape);
  const RowKeys rows = site_keys(kSitesOp, indices, data->keyed.grid, /*drops=*/false);
  data->indices =
      indices.to(at::kInt, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
  data->waits = waits && !core::is_traced(indices);
  data->is_captured = core::is_capturing(indices.device());
  TORCH_CHECK(
      !data->waits || !data->is_captured, kSitesOp,
      ": it waits for the device, so use Sites::enqueue while a CUDA graph is being captured");
  // Voxelisers leave their rows in raster order, which needs no sort and has no repeats.
  data->keyed.sorted =
      data->waits && rows.is_unsorted.item<int>() == 0
          ? SortedKeys{.keys = rows.keys}
          : sort_keys(kSitesOp, rows.keys, data->keyed.grid, /*are_distinct=*/true);
  if (data->waits) {
    core::finish_work(indices.device());
  }
  return data;
}

}  // namespace
}  // namespace offgrid::voxels

namespace offgrid::ops {

using at::Tensor;

Sites::Sites(const Tensor& indices, std::vector<int64_t> spatial_shape, int64_t batch_size)
    : data_(voxels::new_sites(indices, std::move(spatial_shape), batch_size, /*waits=*/true)) {}

Sites Sites::enqueue(const Tensor& indices, std::vector<int64_t> spatial_shape,
                     int64_t batch_size) {
  return Sites(voxels::new_sites(indices, std::move(spatial_shape), batch_size, /*waits=*/false));
}

int64_t Sites::rows() const { return core::fixed_size(data_->indices, 0); }

Tensor Sites::indices() const {
  core::keep_for_current_stream(data_->indices);
  return data_->indices.clone();
}

const std::vector<int64_t>& Sites::spatial_shape() const { return data_->spatial_shape; }

int64_t Sites::batch_size() const { return data_->keyed.grid.front(); }

at::Device Sites::device() const { return data_->indices.device(); }

Tensor SparseTensor::dense(bool channels_first) const {
  constexpr std::string_view kOp = "SparseTensor::dense";
  const voxels::SiteData& data = sites.data();
  core::check_strided(kOp, "features", features);
  core::check_shape(kOp, "features", features, {sites.rows(), -1}, "[sites, channels]");
  core::check_same_device(kOp, "features", features, "the sites", data.indices);
  core::keep_for_current_stream(data.indices);
  std::vector<int64_t> sizes = data.keyed.grid;
  // The sites of Sites::enqueue may still prove to be outside the shape.
  const c10::List<std::optional<Tensor>> place;
  for (size_t i = 0; i < sizes.size(); ++i) {
    place.push_back(data.indices.select(1, static_cast<int64_t>(i)).clamp(0, sizes[i] - 1));
  }
  sizes.insert(channels_first ? sizes.begin() + 1 : sizes.end(), features.size(1));
  const Tensor grid = features.new_zeros(sizes);
  (channels_first ? grid.movedim(1, -1) : grid).index_put_(place, features);
  return grid;
}

}  // namespace offgrid::ops
