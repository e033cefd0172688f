// LayerNorm and a residual in one pass. A team of up to 32 lanes owns a row, and reads it three
// times, the last two from the L1 cache.
#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/warp.cuh"
#include "core/kernel/lane_sum.h"
#include "graph/mlp/kernels.h"

namespace offgrid::graph {
namespace {

using namespace kernel::cuda;
using kernel::kPackLanes;
using W = Unrolled<kPackLanes>;

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads)
    add_norm(const __grid_constant__ AddNormParams p, int bits) {
  const bool exists = thread_in_grid() >> bits < p.rows;
  const int64_t row = exists ? thread_in_grid() >> bits : p.rows - 1;
  const int first = (thread_in_block() & ((1 << bits) - 1)) * kPackLanes;
  const auto load = [](const void* data, int64_t i) {
    return W::load<float>(static_cast<const T*>(data) + i);
  };
  const auto mean_of = [&](const auto& term) {
    W::Pack<float> sums{};
#pragma unroll 2
    for (int64_t column = first; column < p.width; column += kPackLanes << bits) {
      sums = sums + term(load(p.x, row * p.width + column));
    }
    auto sum = kernel::lane_sum<float>(sums);
    for (int bit = 0; bit < bits; ++bit) {
      sum += __shfl_xor_sync(kWholeWarp, sum, 1 << bit);
    }
    return sum / static_cast<float>(p.width);
  };
  for (int64_t column = first; p.residual != nullptr && column < p.width;
       column += kPackLanes << bits) {
    kernel::prefetch(static_cast<const T*>(p.residual) + (row * p.width + column));
  }
  const auto mean = W::splat(mean_of([](auto x) { return x; }));
  const float factor = rsqrtf(mean_of([&](auto x) { return (x - mean) * (x - mean); }) + p.eps);
#pragma unroll 2
  for (int64_t column = first; exists && column < p.width; column += kPackLanes << bits) {
    const int64_t at = row * p.width + column;
    const auto normed =
        (load(p.x, at) - mean) * W::splat(factor) * load(p.weight, column) + load(p.bias, column);
    W::store(static_cast<T*>(p.y) + at,
             p.residual != nullptr ? normed + load(p.residual, at) : normed);
  }
  if (exists && first == 0) {
    p.means[row] = mean.lane[0];
    p.factors[row] = factor;
  }
}

}  // namespace

void run(const AddNormParams& params, const kernel::CudaContext& context) {
  int bits = 0;
  while (1 << bits < kWarpSize && 2 * kPackLanes << bits < params.width) {
    ++bits;
  }
  kernel::visit_floating(params.dtype, [&](auto element) {
    if constexpr (!std::is_same_v<decltype(element), double>) {
      launch(add_norm<decltype(element)>, kernel::ceil_div<int64_t>(params.rows << bits, kThreads),
             kThreads, context, params, bits);
    }
  });
}

}  // namespace offgrid::graph
