#include <cstdint>

#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/launch.cuh"
#include "sphere/kernels.h"

namespace offgrid::sphere {
namespace {

using kernel::cuda::kWarpSize;

constexpr int kSide = 64;
constexpr int kWarps = 8;

// A block turns one square tile in shared memory, so that reads and writes are both along rows.
template <class Source, class Target>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    transpose(TransposeParams p, unsigned tiles_down, unsigned tiles_across) {
  using One = kernel::cuda::Unrolled<1>;
  using Value = kernel::Accumulator<Source>;
  __shared__ Value tile[kSide][kSide + 1];
  // The shorter axis goes first, so that neighbouring blocks share their partly used cache lines.
  const unsigned place = blockIdx.x % (tiles_down * tiles_across);
  const bool is_tall = tiles_down > tiles_across;
  const int64_t top = int64_t{is_tall ? place / tiles_across : place % tiles_down} * kSide;
  const int64_t left = int64_t{is_tall ? place % tiles_across : place / tiles_down} * kSide;
  const int64_t matrix = blockIdx.x / (tiles_down * tiles_across) * p.source_shape.points();
  const auto height = static_cast<int>(kernel::min<int64_t>(p.source_shape.rows - top, kSide));
  const auto width = static_cast<int>(kernel::min<int64_t>(p.source_shape.columns - left, kSide));
  const auto each_cell = [](int rows, int columns, const auto& body) {
#pragma unroll
    for (int i = 0; i < kSide * kSide / (kWarps * kWarpSize); ++i) {
      const int row = i / 2 * kWarps + kernel::cuda::warp_id();
      const int column = i % 2 * kWarpSize + kernel::cuda::lane_id();
      if (row < rows && column < columns) {
        body(i, row, column);
      }
    }
  };

  // All loads are under way before the first is used.
  One::Raw<Source> raw[kSide * kSide / (kWarps * kWarpSize)];
  const Source* source =
      static_cast<const Source*>(p.source) + (matrix + top * p.source_shape.columns + left);
  each_cell(height, width, [&](int i, int row, int column) {
    raw[i] = One::fetch(source + (row * p.source_shape.columns + column));
  });
  each_cell(height, width, [&](int i, int row, int column) {
    tile[row][column] = One::only(One::widen<Value, Source>(raw[i]));
  });
  __syncthreads();
  Target* target = static_cast<Target*>(p.target) + (matrix + left * p.source_shape.rows + top);
  each_cell(width, height, [&](int, int row, int column) {
    One::store(target + (row * p.source_shape.rows + column), One::splat(tile[column][row]));
  });
}

}  // namespace

void run(const TransposeParams& params, const kernel::CudaContext& context) {
  const auto down = kernel::ceil_div<int64_t>(params.source_shape.rows, kSide);
  const auto across = kernel::ceil_div<int64_t>(params.source_shape.columns, kSide);
  kernel::visit_floating(params.target_dtype, [&](auto element) {
    using Target = decltype(element);
    kernel::cuda::launch(params.source_dtype == params.target_dtype
                             ? transpose<Target, Target>
                             : transpose<kernel::Accumulator<Target>, Target>,
                         params.count * down * across, kWarps * kWarpSize, context, params,
                         static_cast<unsigned>(down), static_cast<unsigned>(across));
  });
}

}  // namespace offgrid::sphere
