// The dense stage. Its operands are [samples, groups, rows, points], with dense points.
#pragma once

#include <cstdint>

#include "sphere/filters.h"

namespace offgrid::sphere {

struct Range {
  int64_t first;
  int64_t count;

  [[nodiscard]] at::Tensor of(const at::Tensor& tensor, int64_t dim) const {
    return count == tensor.size(dim) ? tensor : tensor.narrow(dim, first, count);
  }
  [[nodiscard]] Range times(int64_t factor) const {
    return {.first = first * factor, .count = count * factor};
  }
};

// cuBLAS is five times slower unless its matrices' dense axes are whole multiples of 16 bytes. A
// source is copied unless it has this many rows, of which the added ones are zero.
int64_t blas_rows(const Work& work, int64_t rows);

// A matrix for each group.
class ChannelGemm {
 public:
  // `weights` is 4-D, [groups, ...], whose next `row_dims` axes are the rows, and the rest the
  // columns.
  ChannelGemm(const Work& work, at::Tensor weights, int row_dims);

  // target = matrix[groups, rows] x source + bias. `bias` is [groups, rows] or undefined.
  void apply(Range groups, Range rows, const at::Tensor& source, const at::Tensor& target,
             const at::Tensor& bias = {});

 private:
  [[nodiscard]] StridedMatrix strided(int64_t first_group, int64_t first_row) const;

  // [groups, rows, columns padded with zeros to kGemmStep]
  const at::Tensor& matrix(at::ScalarType dtype);

  const Work& work_;
  at::Tensor weights_;
  int row_dims_;
  at::Tensor matrix_;
};

// [groups, left rows, right rows]: the products of each two rows, summed over samples and points.
at::Tensor weight_gradient(const Work& work, const at::Tensor& left, const at::Tensor& right);

}  // namespace offgrid::sphere
