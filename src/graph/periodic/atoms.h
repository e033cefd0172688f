// Checks of the positions, cells and batch vectors that the ops on atoms take.
#pragma once

#include <string_view>

#include "core/checks.h"
#include "core/launch.h"
#include "spatial/cell.h"

namespace offgrid::graph {

// float32 or float64.
inline void check_geometry(std::string_view op, std::string_view name, const at::Tensor& tensor,
                           core::SizesRef sizes, std::string_view shape) {
  core::check_shape(op, name, tensor, sizes, shape);
  TORCH_CHECK(tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kDouble, op, ": ",
              name, " must be float32 or float64, but is ", tensor.scalar_type());
}

// `cell` and `batch` may be undefined.
inline void check_atoms(std::string_view op, const at::Tensor& pos, const at::Tensor& cell,
                        const at::Tensor& batch) {
  check_geometry(op, "pos", pos, {-1, 3}, "[N, 3]");
  if (batch.defined()) {
    core::check_index(op, "batch", batch);
    core::check_shape(op, "batch", batch, {pos.sym_size(0)}, "[N]");
    core::check_same_device(op, "batch", batch, "pos", pos);
  }
  if (cell.defined()) {
    check_geometry(op, "cell", cell, {batch.defined() ? -1 : 1, 3, 3},
                   batch.defined() ? "[B, 3, 3]" : "[1, 3, 3] without a batch");
    core::check_same_device(op, "cell", cell, "pos", pos);
  }
}

// Of a dense tensor, which may be undefined.
inline spatial::Vec3Array vec3_array(const at::Tensor& tensor) {
  return {core::input_data(tensor), tensor.defined() && tensor.scalar_type() == at::kDouble};
}

}  // namespace offgrid::graph
