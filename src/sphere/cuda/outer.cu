// The weight gradient of the channel mix.
#include <cstdint>

#include "sphere/cuda/thin_products.cuh"

namespace offgrid::sphere {
namespace {

using namespace kernel::cuda;
using kernel::ceil_div;
using kernel::min;

// A warp owns 16 kDown x 8 kAcross results, summed over one part of the points, kSteps steps at a
// time. Neighbouring warps share their left rows.
template <class Products, class Source, int kDown, int kAcross, int kSteps>
__global__ void __launch_bounds__(kWarps* kWarpSize, blocks_at_once<Products>(kDown))
    outer(const __grid_constant__ OuterParams p, int tiles_down, int tiles_across) {
  using Element = typename Products::Element;
  constexpr int kStride = kSteps * kMixStep;
  int64_t warp = thread_in_grid() / kWarpSize;
  const auto next_digit = [&](int64_t base) {
    const int64_t digit = warp % base;
    warp /= base;
    return static_cast<int>(digit);
  };
  const int column_base = next_digit(tiles_across) * kAcross * kTileColumns;
  const int row_base = next_digit(tiles_down) * kDown * kTileRows + own_row();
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
  int64_t room = 0;  // the points from the lane's quad on
  const auto advance = [&](bool has_more) {
    const int64_t point = first_point + own_quad() * kQuad;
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
    return room > step * kMixStep ? Quads::fetch(data + offset + step * kMixStep)
                                  : decltype(Quads::fetch(data)){};
  };
  RawQuad<Element> left[kSteps][kDown][2]{};
  RawQuad<Source> right[kSteps][kAcross]{};
  const auto fetch_left = [&](int step, int m) {
    left[step][m][0] = fetch(left_data, p.left, row_base + m * kTileRows, step);
    left[step][m][1] = fetch(left_data, p.left, row_base + m * kTileRows + kTileRows / 2, step);
  };
  const auto fetch_right = [&](int step, int n) {
    right[step][n] = fetch(right_data, p.right, column_base + n * kTileColumns + own_row(), step);
  };

  // As in the mix, operands are fetched a round ahead. The first round multiplies zeros.
  FloatQuad sums[kDown][kAcross]{};
#pragma unroll 1
  for (int64_t rounds = strides * (part + 1) / p.parts - begin; rounds >= 0; --rounds) {
    advance(rounds > 0);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      typename Products::Right columns[kAcross];
#pragma unroll
      for (int n = 0; n < kAcross; ++n) {
        columns[n] = Products::template right<Source>(right[step][n]);
        fetch_right(step, n);
      }
#pragma unroll
      for (int m = 0; m < kDown; ++m) {
        const typename Products::Left rows[]{
            Products::template left<Element>(left[step][m][0], left[step][m][1])};
        fetch_left(step, m);
        accumulate<Products>(rows, columns, [&](int, int n) -> FloatQuad& { return sums[m][n]; });
      }
    }
  }

  float* partial = p.partial + (part * p.shape.groups + group) * p.left.rows * p.right.rows;
#pragma unroll
  for (int i = 0; i < kDown * kAcross * kQuad; ++i) {
    const int m = i / (kAcross * kQuad);
    const int n = i / kQuad % kAcross;
    const int row = row_base + m * kTileRows + i % kQuad / 2 * kTileRows / 2;
    const int column = column_base + n * kTileColumns + 2 * own_quad() + i % 2;
    if (row < p.left.rows && column < p.right.rows) {
      partial[int64_t{row} * p.right.rows + column] = sums[m][n].lane[i % kQuad];
    }
  }
}

}  // namespace

void run(const OuterParams& params, const kernel::CudaContext& context) {
  const Shape tile = outer_tile(params.left.rows, params.right.rows);
  const auto down = static_cast<int>(kernel::ceil_div<int64_t>(params.left.rows, tile.rows));
  const auto across = static_cast<int>(kernel::ceil_div<int64_t>(params.right.rows, tile.columns));
  const int64_t warps = params.parts * params.shape.groups * down * across;
  visit_products(params.shape.arithmetic, params.right.dtype, [&](auto products, auto source) {
    using Products = decltype(products);
    using Source = decltype(source);
    launch(tile.rows == kTileRows
               ? outer<Products, Source, 1, 2, 4>
               : outer<Products, Source, 4, 4, 4 / sizeof(typename Products::Element)>,
           kernel::ceil_div<int64_t>(warps, kWarps), kWarps * kWarpSize, context, params, down,
           across);
  });
}

}  // namespace offgrid::sphere
