// The weight gradient of the channel GEMM: a split-K product over the points, on mma.sync. A warp
// owns a tile of the result for one part of the points, and the host adds up the parts in order.
#include <cstdint>

#include "sphere/cuda/hopper.cuh"
#include "sphere/cuda/thin_gemm.cuh"

namespace offgrid::sphere {
namespace {

using namespace kernel::cuda;
using kernel::ceil_div;
using kernel::min;

// A warp owns 16 kDown x 8 kAcross results, summed over one part of the points, kSteps steps at a
// time. Neighbouring warps share their left rows.
template <class Mma, class Source, int kDown, int kAcross, int kSteps>
__global__ void __launch_bounds__(kWarps* kWarpSize, blocks_per_sm<Mma>(kDown))
    weight_gradient_gemm(const __grid_constant__ WeightGradientParams p, int tiles_down,
                         int tiles_across) {
  using Element = typename Mma::Element;
  constexpr int kStride = kSteps * kGemmStep;
  int64_t warp = thread_in_grid() / kWarpSize;
  const auto next_digit = [&](int64_t base) {
    const int64_t digit = warp % base;
    warp /= base;
    return static_cast<int>(digit);
  };
  const int column_base = next_digit(tiles_across) * kAcross * kMmaN;
  const int row_base = next_digit(tiles_down) * kDown * kMmaM + group_id();
  const int group = next_digit(p.shape.groups);
  const int64_t part = warp;
  if (part >= p.parts) {
    return;
  }

  const auto strides_per_sample = ceil_div<int64_t>(p.shape.points, kStride);
  const int64_t strides = strides_per_sample * p.shape.batch;
  const int64_t begin = strides * part / p.parts;
  int64_t sample = begin / strides_per_sample;
  int64_t first_point = begin % strides_per_sample * kStride;
  const Element* left_data = nullptr;
  const Source* right_data = nullptr;
  int64_t room = 0;  // the points from the lane's vec4 on
  const auto advance = [&](bool has_more) {
    const int64_t point = first_point + thread_in_group() * kVec4;
    left_data = first_row<const Element>(p.left, sample, group) + point;
    right_data = first_row<const Source>(p.right, sample, group) + point;
    room = has_more ? p.shape.points - point : 0;
    first_point += kStride;
    if (first_point >= p.shape.points) {
      first_point = 0;
      ++sample;
    }
  };
  const auto fetch = [&](const auto* data, const Fields& fields, int row, int step) {
    // Rows beyond the end give results that are never stored.
    const auto offset = static_cast<uint64_t>(static_cast<uint32_t>(min(row, fields.rows - 1))) *
                        static_cast<uint32_t>(fields.row_stride);
    return room > step * kGemmStep ? Vec4::fetch(data + offset + step * kGemmStep)
                                   : decltype(Vec4::fetch(data)){};
  };
  RawVec4<Element> left[kSteps][kDown][2]{};
  RawVec4<Source> right[kSteps][kAcross]{};
  const auto fetch_left = [&](int step, int m) {
    left[step][m][0] = fetch(left_data, p.left, row_base + m * kMmaM, step);
    left[step][m][1] = fetch(left_data, p.left, row_base + m * kMmaM + kMmaM / 2, step);
  };
  const auto fetch_right = [&](int step, int n) {
    right[step][n] = fetch(right_data, p.right, column_base + n * kMmaN + group_id(), step);
  };

  // As in the channel GEMM, operands are fetched a round ahead. The first round multiplies zeros.
  Float4 acc[kDown][kAcross]{};
#pragma unroll 1
  for (int64_t rounds = strides * (part + 1) / p.parts - begin; rounds >= 0; --rounds) {
    advance(rounds > 0);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      typename Mma::FragB columns[kAcross];
#pragma unroll
      for (int n = 0; n < kAcross; ++n) {
        columns[n] = Mma::template frag_b<Source>(right[step][n]);
        fetch_right(step, n);
      }
#pragma unroll
      for (int m = 0; m < kDown; ++m) {
        const typename Mma::FragA rows[]{
            Mma::template frag_a<Element>(left[step][m][0], left[step][m][1])};
        fetch_left(step, m);
        warp_gemm<Mma>(rows, columns, [&](int, int n) -> Float4& { return acc[m][n]; });
      }
    }
  }

  float* partial = p.partial + (part * p.shape.groups + group) * p.left.rows * p.right.rows;
#pragma unroll
  for (int i = 0; i < kDown * kAcross * kVec4; ++i) {
    const int m = i / (kAcross * kVec4);
    const int n = i / kVec4 % kAcross;
    const int row = row_base + m * kMmaM + i % kVec4 / 2 * kMmaM / 2;
    const int column = column_base + n * kMmaN + 2 * thread_in_group() + i % 2;
    if (row < p.left.rows && column < p.right.rows) {
      partial[int64_t{row} * p.right.rows + column] = acc[m][n].lane[i % kVec4];
    }
  }
}

}  // namespace

void run(const WeightGradientParams& params, const kernel::CudaContext& context) {
#if OFFGRID_HOPPER
  if (run_sm90(params, context)) {
    return;
  }
#endif
  const Shape tile = weight_gradient_tile(params.left.rows, params.right.rows);
  const auto down = static_cast<int>(kernel::ceil_div<int64_t>(params.left.rows, tile.rows));
  const auto across = static_cast<int>(kernel::ceil_div<int64_t>(params.right.rows, tile.columns));
  const int64_t warps = params.parts * params.shape.groups * down * across;
  visit_mma(params.shape.arithmetic, params.right.dtype, [&](auto mma, auto source) {
    using Mma = decltype(mma);
    using Source = decltype(source);
    launch(tile.rows == kMmaM
               ? weight_gradient_gemm<Mma, Source, 1, 2, 4>
               : weight_gradient_gemm<Mma, Source, 4, 4, 4 / sizeof(typename Mma::Element)>,
           kernel::ceil_div<int64_t>(warps, kWarps), kWarps * kWarpSize, context, params, down,
           across);
  });
}

}  // namespace offgrid::sphere
