// A thread owns four channels of a run of rows, which share its weights.
#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/launch.cuh"
#include "points/mlp/first_rows.h"

namespace offgrid::points::mlp {
namespace {

using namespace kernel::cuda;
using W = Unrolled<4>;

constexpr int kThreads = 256;
constexpr int kRun = 8;

__global__ void __launch_bounds__(kThreads) first_rows(const __grid_constant__ FirstRowsParams p) {
  const int64_t run = thread_in_grid() / (p.channels / W::kLanes);
  const int64_t channel = thread_in_grid() * W::kLanes - run * p.channels;
  if (run * kRun >= p.rows) {
    return;
  }
  W::Pack<float> sums[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const int64_t row = kernel::min(run * kRun + i, p.rows - 1);
    const int64_t source = __ldg(p.source + row);
    sums[i] =
        source >= 0 ? W::load<float>(p.table + (source * p.channels + channel)) : W::Pack<float>{};
#pragma unroll
    for (int64_t axis = 0; axis < 3; ++axis) {
      sums[i] = sums[i] + W::splat(__ldg(p.offsets + (3 * row + axis))) *
                              W::load<float>(p.weight + (axis * p.channels + channel));
    }
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (const int64_t row = run * kRun + i; row < p.rows) {
      W::store(p.out + (row * p.channels + channel), sums[i]);
    }
  }
}

}  // namespace

void run(const FirstRowsParams& params, const kernel::CudaContext& context) {
  const int64_t threads =
      kernel::ceil_div<int64_t>(params.rows, kRun) * (params.channels / W::kLanes);
  launch(first_rows, kernel::ceil_div<int64_t>(threads, kThreads), kThreads, context, params);
}

}  // namespace offgrid::points::mlp
