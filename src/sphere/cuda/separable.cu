#include <cstdint>

#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/launch.cuh"
#include "sphere/kernels.h"

namespace offgrid::sphere {
namespace {

constexpr int kThreads = 256;
constexpr int kPlanesPerThread = 8;

// A thread owns one cell of the result in a few planes, which share its taps.
template <class T>
__global__ void resample(SeparableParams p) {
  using Sum = kernel::Accumulator<T>;
  using One = kernel::cuda::Unrolled<1>;
  const int64_t cells = p.target_shape.points();
  const int64_t first_plane = kernel::cuda::thread_in_grid() / cells * kPlanesPerThread;
  if (first_plane >= p.planes) {
    return;
  }
  const auto cell = static_cast<int>(kernel::cuda::thread_in_grid() % cells);
  const int row = cell / static_cast<int>(p.target_shape.columns);
  const int column = cell % static_cast<int>(p.target_shape.columns);
  const T* source = static_cast<const T*>(p.source) + first_plane * p.source_shape.points();

  Sum sums[kPlanesPerThread]{};
  for (int r = p.rows.starts[row]; r < p.rows.starts[row + 1]; ++r) {
    for (int c = p.columns.starts[column]; c < p.columns.starts[column + 1]; ++c) {
      const auto weight = static_cast<Sum>(p.rows.weights[r] * p.columns.weights[c]);
      const T* tap = source + (p.rows.indices[r] * p.source_shape.columns + p.columns.indices[c]);
#pragma unroll
      for (int i = 0; i < kPlanesPerThread; ++i) {
        if (first_plane + i < p.planes) {
          sums[i] += weight * One::only(One::load<Sum>(tap + i * p.source_shape.points()));
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kPlanesPerThread; ++i) {
    if (first_plane + i < p.planes) {
      One::store(static_cast<T*>(p.target) + ((first_plane + i) * cells + cell),
                 One::splat(sums[i]));
    }
  }
}

}  // namespace

void run(const SeparableParams& params, const kernel::CudaContext& context) {
  const int64_t threads =
      kernel::ceil_div<int64_t>(params.planes, kPlanesPerThread) * params.target_shape.points();
  kernel::visit_floating(params.dtype, [&](auto element) {
    kernel::cuda::launch(resample<decltype(element)>, kernel::ceil_div<int64_t>(threads, kThreads),
                         kThreads, context, params);
  });
}

}  // namespace offgrid::sphere
