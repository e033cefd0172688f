#pragma once

#include <ATen/ATen.h>

namespace offgrid::nn {

// A matrix [out, in] times each sample of `cells` [B, in, N], plus `bias` [out, 1] if that is
// defined. Only for a lone product does cuBLAS split the long sum of the matrix's gradient.
inline at::Tensor mix_channels(const at::Tensor& matrix, const at::Tensor& cells,
                               const at::Tensor& bias) {
  if (cells.size(0) == 1) {
    const at::Tensor lone = cells.squeeze(0);
    return (bias.defined() ? at::addmm(bias, matrix, lone) : matrix.mm(lone)).unsqueeze(0);
  }
  const at::Tensor matrices = matrix.expand({cells.size(0), -1, -1});
  return bias.defined() ? at::baddbmm(bias, matrices, cells) : matrices.bmm(cells);
}

}  // namespace offgrid::nn
