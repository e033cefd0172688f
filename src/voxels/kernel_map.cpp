#include <utility>

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>

#include "core/checks.h"
#include "core/launch.h"
#include "core/op.h"
#include "voxels/sites.h"

namespace offgrid::voxels {
namespace {

using at::Tensor;

std::vector<Tensor> tensors_of_map(const ops::KernelMap& map) {
  const auto& [forward, backward] = map.data().tables;
  std::vector<Tensor> tensors{map.output().data().indices, forward.targets, forward.sources,
                              forward.masks};
  if (!backward.is_mirrored) {
    tensors.insert(tensors.end(), {backward.targets, backward.sources, backward.masks});
  }
  return tensors;
}

Table checked_table(std::string_view op, at::TensorList tensors, const Tensor& first_sources) {
  for (const Tensor& tensor : tensors) {
    core::check_strided(op, "a tensor of the map", tensor);
    core::check_same_device(op, "a tensor of the map", tensor, "another", first_sources);
    TORCH_CHECK(tensor.scalar_type() == at::kInt, op, ": a map's tensors are int32, but one is ",
                tensor.scalar_type());
  }
  core::check_shape(op, "the map's sources", first_sources, {-1, -1}, "[offsets, slots]");
  const int64_t offsets = core::fixed_size(first_sources, 0);
  TORCH_CHECK(offsets >= 1 && offsets <= kMaxOffsets, op, ": a map has 1 to ", kMaxOffsets,
              " offsets, but this has ", offsets);
  const SymInt slots = tensors[0].sym_numel();
  core::check_shape(op, "the map's sources", tensors[1], {offsets, slots}, "[offsets, slots]");
  core::check_shape(op, "the map's masks", tensors[2],
                    {core::ceil_div(slots, kGroupSlots), mask_words(static_cast<int>(offsets))},
                    "[groups, words]");
  return {.targets = tensors[0].contiguous(),
          .sources = tensors[1].contiguous(),
          .masks = tensors[2].contiguous()};
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define_composite(
      library,
      "submanifold_map(Tensor indices, int[] spatial_shape, int batch_size, int[] kernel_size, "
      "int[] dilation=[1]) -> Tensor[]",
      [](const Tensor& indices, at::IntArrayRef shape, int64_t batch_size,
         at::IntArrayRef kernel_size, at::IntArrayRef dilation) {
        return tensors_of_map(ops::Sites::enqueue(indices, shape.vec(), batch_size)
                                  .submanifold_map(kernel_size.vec(), dilation.vec()));
      });
  core::define_composite(
      library,
      "strided_map(Tensor indices, int[] spatial_shape, int batch_size, int[] kernel_size, "
      "int[] stride=[1], int[] padding=[0], int[] dilation=[1]) -> Tensor[]",
      [](const Tensor& indices, at::IntArrayRef shape, int64_t batch_size,
         at::IntArrayRef kernel_size, at::IntArrayRef stride, at::IntArrayRef padding,
         at::IntArrayRef dilation) {
        return tensors_of_map(ops::Sites::enqueue(indices, shape.vec(), batch_size)
                                  .strided_map({.kernel_size = kernel_size.vec(),
                                                .stride = stride.vec(),
                                                .padding = padding.vec(),
                                                .dilation = dilation.vec()}));
      });
}

}  // namespace

const Tables& checked_tables(std::string_view op, const ops::SparseTensor& x,
                             const ops::KernelMap& map) {
  TORCH_CHECK(x.sites.is_same(map.input()), op, ": the map was built on other sites, of ",
              map.input().rows(), " rows, than the ", x.sites.rows(),
              " of the input. Ask the input's own sites for their map");
  return map.data().tables;
}

Tables tables_of_tensors(std::string_view op, at::TensorList map, bool inverse) {
  TORCH_CHECK(map.size() == 4 || map.size() == 7, op,
              ": a map is the 4 tensors of submanifold_map or the 7 of strided_map, but there are ",
              map.size());
  Tables tables{.forward = checked_table(op, map.slice(1, 3), map[2]),
                .backward = checked_table(op, map.slice(map.size() - 3), map[2])};
  tables.backward.is_mirrored = map.size() == 4;
  return inverse ? tables.inverse() : tables;
}

}  // namespace offgrid::voxels

namespace offgrid::ops {

using voxels::AxisWindows;
using voxels::MapData;

KernelMap Sites::submanifold_map(const PerAxis& kernel_size, const PerAxis& dilation) const {
  constexpr std::string_view kOp = "submanifold_map";
  const AxisWindows window =
      AxisWindows::centred(kOp, kernel_size, dilation, spatial_shape().size());
  const std::scoped_lock lock(data_->mutex);
  if (const auto known = data_->submanifold_maps.find(window.numbers());
      known != data_->submanifold_maps.end()) {
    return {*this, *this, known->second};
  }
  const c10::InferenceMode normal_tensors(false);
  const auto map = std::make_shared<const MapData>(
      MapData{.tables = voxels::submanifold_tables(kOp, data_->keyed, window),
              .kernel_size = window.kernel_size()});
  // What is being captured has not run, so sites from before the capture must not remember it.
  if (core::is_capturing(device()) == data_->is_captured) {
    if (data_->waits) {
      core::finish_work(device());
    }
    data_->submanifold_maps.emplace(window.numbers(), map);
  }
  return {*this, *this, map};
}

KernelMap Sites::strided_map(const Window& window) const {
  constexpr std::string_view kOp = "strided_map";
  const AxisWindows axes(kOp, window, spatial_shape().size());
  const std::scoped_lock lock(data_->mutex);
  std::shared_ptr<const voxels::SiteData> child = data_->children[axes.numbers()].lock();
  if (child == nullptr) {
    TORCH_CHECK(!core::is_capturing(device()), kOp,
                ": it waits for the device, so build the map before a CUDA graph is captured, "
                "and keep it or its output alive");
    const c10::InferenceMode normal_tensors(false);
    const voxels::KeyGroups sites = voxels::strided_sites(kOp, data_->keyed, axes);
    const auto made = std::make_shared<voxels::SiteData>();
    made->indices = sites.indices;
    made->keyed = {.sorted = {.keys = sites.keys},
                   .grid = axes.output_grid(kOp, data_->keyed.grid)};
    made->spatial_shape.assign(made->keyed.grid.begin() + 1, made->keyed.grid.end());
    made->waits = data_->waits;
    made->parent = *this;
    made->map_from_parent = std::make_shared<const MapData>(
        MapData{.tables = voxels::strided_tables(kOp, data_->keyed, made->keyed, axes),
                .kernel_size = axes.kernel_size()});
    if (made->waits) {
      core::finish_work(device());
    }
    child = made;
    // A replay changes captured sites, and this map would not follow them.
    if (!data_->is_captured) {
      data_->children[axes.numbers()] = child;
    }
  }
  return {*this, Sites(child), child->map_from_parent};
}

std::optional<KernelMap> Sites::origin() const {
  const std::optional<Sites>& parent = data_->parent;
  if (!parent.has_value()) {
    return std::nullopt;
  }
  return KernelMap(*parent, *this, data_->map_from_parent);
}

const std::vector<int64_t>& KernelMap::kernel_size() const { return data_->kernel_size; }

KernelMap KernelMap::inverse() const {
  return {output_, input_,
          std::make_shared<const MapData>(
              MapData{.tables = data_->tables.inverse(), .kernel_size = data_->kernel_size})};
}

at::Tensor KernelMap::neighbours() const {
  const voxels::Table& table = data_->tables.forward;
  core::keep_for_current_stream({table.targets, table.sources});
  return at::empty_like(table.sources)
      .index_copy_(1, table.targets.to(at::kLong),
                   table.is_mirrored ? table.sources.flip(0) : table.sources);
}

}  // namespace offgrid::ops
