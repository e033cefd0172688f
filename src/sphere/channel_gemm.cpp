// Chooses between our kernels and libtorch's BLAS for each product.
#include "sphere/channel_gemm.h"

#include <algorithm>
#include <limits>
#include <utility>

#include <ATen/ops/bmm.h>
#include <ATen/ops/mm.h>
#include <c10/util/accumulate.h>

#include "core/precision.h"
#include "sphere/padding.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;
using kernel::ceil_div;

constexpr int64_t kBlasTile = 48;
constexpr int64_t kBlasAlignment = 8;

int64_t padded(int64_t columns) { return ceil_div<int64_t>(columns, kGemmStep) * kGemmStep; }

bool is_in_vec4s(const Tensor& fields) {
  const auto is_whole = [](int64_t count) { return count % kVec4 == 0; };
  return is_whole(fields.size(3)) && std::ranges::all_of(fields.strides().slice(0, 3), is_whole) &&
         is_whole(static_cast<int64_t>(reinterpret_cast<uintptr_t>(fields.const_data_ptr()) /
                                       fields.element_size()));
}

// Such a product is bound by memory, and its layer by launches. Our kernels then spare it the
// copies of the weights and of float32 input that cuBLAS would need.
bool is_small(const Work& work, const Tensor& a, const Tensor& b) {
  return at::elementSize(work.dtype) == 2 && a.size(2) * b.size(2) <= 48 << 10;
}

bool is_thin(const Tensor& a, const Tensor& b) {
  return std::min(a.size(2), b.size(2)) < kBlasTile;
}

// cuBLAS is the faster only on matrices that fill its tiles, and it has no float32 accuracy on
// tensor cores.
bool takes_own_kernel(const Work& work, const Tensor& a, const Tensor& b, bool suits_blas) {
  return work.device.is_cuda() && work.dtype != at::kDouble &&
         (work.exact || is_thin(a, b) || !suits_blas) && is_in_vec4s(a) && is_in_vec4s(b);
}

Fields fields_of(const Tensor& tensor) {
  return {.data = const_cast<void*>(tensor.const_data_ptr()),
          .dtype = core::kernel_dtype(tensor.scalar_type()),
          .rows = static_cast<int>(tensor.size(2)),
          .batch_stride = tensor.stride(0),
          .group_stride = tensor.stride(1),
          .row_stride = tensor.stride(2)};
}

GemmShape shape_of(const Work& work, const Tensor& fields) {
  return {.arithmetic = work.arithmetic(),
          .batch = fields.size(0),
          .groups = fields.size(1),
          .points = fields.size(3)};
}

// In the work's dtype, and with rows of zeros added where BLAS needs them.
Tensor for_blas(const Work& work, const Tensor& fields) {
  const int64_t rows = fields.size(2);
  if (blas_rows(work, rows) == rows && (!work.device.is_cuda() || fields.dtype() == work.dtype)) {
    return fields.to(work.dtype);
  }
  const Tensor copy =
      core::allocate({fields.size(0), fields.size(1), blas_rows(work, rows), fields.size(3)},
                     work.dtype, work.device);
  copy_rings(work, fields, copy.slice(2, 0, rows));
  copy.slice(2, rows).zero_();
  return copy;
}

// Batched, and into float32 if that is the result's dtype. Only a lone product gets its sum split.
void multiply(const Tensor& a, const Tensor& b, Tensor result) {
  const bool widens = result.scalar_type() != a.scalar_type();
  if (a.size(0) == 1) {
    result = result[0];
    widens ? at::mm_out(result, a[0], b[0], result.scalar_type()) : at::mm_out(result, a[0], b[0]);
  } else {
    widens ? at::bmm_out(result, a, b, result.scalar_type()) : at::bmm_out(result, a, b);
  }
}

Tensor own_weight_gradient(const Work& work, const Tensor& left, const Tensor& right) {
  const int64_t groups = left.size(1);
  // Warps for a few waves, or for one where the partial sums would outweigh the operands. Fixed
  // numbers make results alike on all cards.
  const int64_t when_wide = is_small(work, left, right) ? 1024 : 12288;
  const int64_t warps = is_thin(left, right) ? 8192 : when_wide;
  constexpr int64_t kMinPoints = 256;
  const Shape tile = weight_gradient_tile(left.size(2), right.size(2));
  const int64_t tiles =
      groups * ceil_div(left.size(2), tile.rows) * ceil_div(right.size(2), tile.columns);
  const int64_t parts =
      std::min(ceil_div(warps, tiles), ceil_div(left.size(0) * left.size(3), kMinPoints));
  const Tensor partial =
      core::allocate({parts, groups, left.size(2), right.size(2)}, at::kFloat, work.device);
  core::Launch(work.op, work.device)
      .on_cuda(WeightGradientParams{.shape = shape_of(work, left),
                                    .left = fields_of(left),
                                    .right = fields_of(right),
                                    .parts = parts,
                                    .partial = core::output_as<float>(partial)});
  return partial.sum(0);
}

}  // namespace

int64_t blas_rows(const Work& work, int64_t rows) {
  const bool is_padded =
      work.device.is_cuda() && work.dtype != at::kDouble && !work.exact && rows >= kBlasTile;
  return is_padded ? ceil_div(rows, kBlasAlignment) * kBlasAlignment : rows;
}

ChannelGemm::ChannelGemm(const Work& work, Tensor weights, int row_dims)
    : work_(work), weights_(std::move(weights)), row_dims_(row_dims) {}

const Tensor& ChannelGemm::matrix(at::ScalarType dtype) {
  if (!matrix_.defined() || matrix_.scalar_type() != dtype) {
    const int64_t rows = c10::multiply_integers(weights_.sizes().slice(1, row_dims_));
    const int64_t columns = c10::multiply_integers(weights_.sizes().slice(1 + row_dims_));
    matrix_ = core::allocate({weights_.size(0), rows, padded(columns)}, dtype, work_.device);
    if (padded(columns) > columns) {
      matrix_.zero_();
    }
    Range{.first = 0, .count = columns}.of(matrix_, 2).view(weights_.sizes()).copy_(weights_);
  }
  return matrix_;
}

StridedMatrix ChannelGemm::strided(int64_t first_group, int64_t first_row) const {
  const auto axis = [&](int64_t outer, int64_t inner) {
    return SplitAxis{.inner_size = static_cast<int>(weights_.size(inner)),
                     .outer_stride = static_cast<int>(weights_.stride(outer)),
                     .inner_stride = static_cast<int>(weights_.stride(inner))};
  };
  return {.data = static_cast<const char*>(weights_.const_data_ptr()) +
                  first_group * weights_.stride(0) * weights_.element_size(),
          .dtype = core::kernel_dtype(weights_.scalar_type()),
          .group_stride = weights_.stride(0),
          .rows = axis(1, row_dims_),
          .columns = axis(row_dims_ + 1, 3),
          .first_row = static_cast<int>(first_row),
          .column_count =
              static_cast<int>(c10::multiply_integers(weights_.sizes().slice(1 + row_dims_)))};
}

void ChannelGemm::apply(Range groups, Range rows, const Tensor& source, const Tensor& target,
                        const Tensor& bias) {
  // Rows are cut only within one group, so the part is as dense as the whole.
  const auto part = [&](at::ScalarType dtype) { return rows.of(groups.of(matrix(dtype), 0), 1); };
  if (takes_own_kernel(work_, source, target, /*suits_blas=*/!is_small(work_, source, target))) {
    ChannelGemmParams params{.shape = shape_of(work_, source),
                             .bias = table_data<float>(bias),
                             .source = fields_of(source),
                             .target = fields_of(target)};
    if (is_small(work_, source, target) && !is_thin(source, target) &&
        source.size(2) <= kMaxResidentColumns && work_.takes(weights_.scalar_type()) &&
        weights_.storage().nbytes() <= std::numeric_limits<int32_t>::max()) {
      params.weights = strided(groups.first, rows.first);
    } else {
      params.matrix = table_data<float>(part(at::kFloat));
    }
    core::Launch(work_.op, work_.device).on_cuda(params);
    return;
  }
  const Tensor operand = for_blas(work_, source);
  const Tensor weights = Range{.first = 0, .count = operand.size(2)}.of(part(work_.dtype), 2);
  multiply(weights.expand({source.size(0), -1, -1, -1}).flatten(0, 1), operand.flatten(0, 1),
           target.flatten(0, 1));
  if (bias.defined()) {
    target.add_(bias.unsqueeze(2));
  }
}

Tensor weight_gradient(const Work& work, const Tensor& left, const Tensor& right) {
  const int64_t groups = left.size(1);
  // A call to BLAS for each sample pays only if the samples are large, and the more so for a small
  // matrix.
  const int64_t points = left.size(3);
  const bool is_large = is_small(work, left, right)
                            ? left.size(2) * points >= 1 << 25 && points % kBlasAlignment == 0
                            : points >= 8192;
  if (takes_own_kernel(work, left, right, /*suits_blas=*/groups == 1 && is_large)) {
    // The kernel on wgmma makes two copies of its right operand, so that must be the smaller.
    const bool swaps = work.exact && !is_thin(left, right) && right.size(2) > left.size(2);
    const Tensor sums = own_weight_gradient(work, swaps ? right : left, swaps ? left : right);
    return swaps ? sums.mT() : sums;
  }
  const Tensor operand = for_blas(work, right);
  Tensor total;
  for (int64_t sample = 0; sample < left.size(0); ++sample) {
    const Tensor sums = core::allocate({groups, left.size(2), operand.size(2)},
                                       core::sum_dtype(work.dtype), work.device);
    multiply(left[sample], operand[sample].mT(), sums);
    total = sample == 0 ? sums : total.add_(sums);
  }
  return Range{.first = 0, .count = right.size(2)}.of(total, 2);
}

}  // namespace offgrid::sphere
