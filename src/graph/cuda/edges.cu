// The kernels that take one edge, or one node, at a time.
#include <cstdint>

#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/launch.cuh"
#include "graph/edge_rules.h"

namespace offgrid::graph {
namespace {

using namespace kernel::cuda;

constexpr int kThreads = 256;
constexpr int kEdgesAtOnce = 4;  // so that their chains of loads overlap

// A team of 2^team_bits lanes owns one head of four neighbouring edges, and lies across its
// channels.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads)
    sddmm_kernel(const __grid_constant__ SddmmParams p, int team_bits) {
  using A = kernel::Accumulator<T>;
  const int64_t team = thread_in_grid() >> team_bits;
  const int lane = thread_in_block() & ((1 << team_bits) - 1);
  const int64_t first = team / p.heads * kEdgesAtOnce;
  const int64_t head = team % p.heads;
  Edge edges[kEdgesAtOnce];
#pragma unroll
  for (int i = 0; i < kEdgesAtOnce; ++i) {
    edges[i] = sorted_edge(p, kernel::min(first + i, p.edges - 1));
  }
  A dots[kEdgesAtOnce]{};
  for (int64_t channel = lane * kWidth; channel < p.channels; channel += kWidth << team_bits) {
#pragma unroll
    for (int i = 0; i < kEdgesAtOnce; ++i) {
#pragma unroll
      for (const A product : edge_products<T, Unrolled<kWidth>>(p, edges[i], head, channel).lane) {
        dots[i] += product;
      }
    }
  }
#pragma unroll
  for (A& dot : dots) {
    for (int bit = 0; bit < team_bits; ++bit) {
      dot += __shfl_xor_sync(kWholeWarp, dot, 1 << bit);
    }
  }
#pragma unroll
  for (int i = 0; i < kEdgesAtOnce; ++i) {
    if (lane == 0 && first + i < p.edges) {
      store_dot(p, edges[i], head, dots[i]);
    }
  }
}

__global__ void check_degrees(DegreeParams p, kernel::FaultSink faults) {
  if (thread_in_grid() < p.nodes) {
    check_degree(p, thread_in_grid(), faults);
  }
}

}  // namespace

void run(const SddmmParams& params, const kernel::CudaContext& context) {
  kernel::visit_floating(params.dtype, [&](auto element) {
    using T = decltype(element);
    constexpr int kWidth = kAccessBytes / sizeof(T);
    const bool is_wide = params.aligned && params.channels % kWidth == 0;
    int team_bits = 0;
    while (1 << team_bits < kWarpSize && (is_wide ? kWidth : 1) << team_bits < params.channels) {
      ++team_bits;
    }
    const int64_t teams = kernel::ceil_div<int64_t>(params.edges, kEdgesAtOnce) * params.heads;
    launch(is_wide ? sddmm_kernel<T, kWidth> : sddmm_kernel<T, 1>,
           kernel::ceil_div<int64_t>(teams << team_bits, kThreads), kThreads, context, params,
           team_bits);
  });
}

void run(const DegreeParams& params, const kernel::CudaContext& context) {
  launch(check_degrees, kernel::ceil_div<int64_t>(params.nodes, kThreads), kThreads, context,
         params, context.faults);
}

}  // namespace offgrid::graph
