// Between groups of keys, public voxels, and the list of tensors that crosses the dispatcher.
#pragma once

#include <vector>

#include "offgrid/ops/voxelize.h"

#include "voxels/keys.h"

namespace offgrid::voxels {

inline ops::Voxels voxels_of(const KeyGroups& groups) {
  return {.indices = groups.indices,
          .voxel_id = groups.group_of_row,
          .indptr = groups.indptr,
          .order = groups.order};
}

inline std::vector<at::Tensor> tensors_of(const ops::Voxels& voxels, at::TensorList more = {}) {
  std::vector tensors{voxels.indices, voxels.voxel_id, voxels.indptr, voxels.order};
  tensors.insert(tensors.end(), more.begin(), more.end());
  return tensors;
}

}  // namespace offgrid::voxels
