#include "offgrid/ops/voxelize.h"

#include "core/checks.h"
#include "core/op.h"
#include "segment/primitives.h"

namespace offgrid::voxels {
namespace {

using at::Tensor;

segment::Grouping grouping_of(std::string_view op, const Tensor& features,
                              const ops::Voxels& voxels, bool are_points) {
  core::check_arithmetic(op, "features", features);
  core::check_index(op, "the voxels' indptr", voxels.indptr);
  core::check_index(op, "the voxels' order", voxels.order);
  const segment::Grouping grouping{.op = op,
                                   .rows = voxels.order.sym_numel(),
                                   .groups = voxels.indptr.sym_numel() - 1,
                                   .indptr = voxels.indptr,
                                   .order = voxels.order};
  const SymInt rows = are_points ? grouping.rows : grouping.groups;
  TORCH_CHECK(features.dim() > 0 && core::agree(features.sym_size(0), rows), op,
              ": features must have a row for each of the ", rows,
              are_points ? " points" : " voxels", ", but have shape ", features.sym_sizes());
  core::check_same_device(op, "features", features, "the voxels", voxels.order);
  return grouping;
}

ops::Voxels voxels_of_tensors(std::string_view op, at::TensorList tensors) {
  TORCH_CHECK(tensors.size() >= 4, op,
              ": voxels are the 4 or more tensors of a voxeliser, but there are ", tensors.size());
  return {.indices = tensors[0], .voxel_id = tensors[1], .indptr = tensors[2], .order = tensors[3]};
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define_composite(
      library, "voxel_pool(Tensor features, Tensor[] voxels, str reduce='mean') -> Tensor",
      [](const Tensor& features, at::TensorList voxels, std::string_view reduce) {
        return ops::voxel_pool(features, voxels_of_tensors("voxel_pool", voxels), reduce);
      });
  core::define_composite(library, "voxel_unpool(Tensor features, Tensor[] voxels) -> Tensor",
                         [](const Tensor& features, at::TensorList voxels) {
                           return ops::voxel_unpool(features,
                                                    voxels_of_tensors("voxel_unpool", voxels));
                         });
}

}  // namespace
}  // namespace offgrid::voxels

namespace offgrid::ops {

at::Tensor voxel_pool(const at::Tensor& features, const Voxels& voxels, std::string_view reduce) {
  return segment::reduce(features,
                         voxels::grouping_of("voxel_pool", features, voxels, /*are_points=*/true),
                         {.reduce = reduce})
      .values;
}

at::Tensor voxel_unpool(const at::Tensor& features, const Voxels& voxels) {
  return segment::gather(
      features, voxels::grouping_of("voxel_unpool", features, voxels, /*are_points=*/false));
}

}  // namespace offgrid::ops
