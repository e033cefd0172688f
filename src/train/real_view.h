// Optimisers, the loss scaler and collectives take a complex number as two real ones.
#pragma once

#include <vector>

#include <ATen/core/Tensor.h>
#include <ATen/ops/view_as_real.h>

namespace offgrid::train {

// Of the same memory. A lazily conjugated tensor is first given its values, in place.
inline std::vector<at::Tensor> real_views(std::vector<at::Tensor> tensors) {
  for (at::Tensor& tensor : tensors) {
    if (tensor.is_conj()) {
      tensor.set_data(tensor.resolve_conj());
    }
    if (tensor.is_complex()) {
      tensor = at::view_as_real(tensor);
    }
  }
  return tensors;
}

}  // namespace offgrid::train
