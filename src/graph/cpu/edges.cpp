// The kernels that take one edge, or one node, at a time.
#include <algorithm>
#include <cstdint>

#include "graph/edge_rules.h"
#include "segment/cpu/tiles.h"

namespace offgrid::graph {
namespace {

template <class T, class W>
void sddmm_kernel(const SddmmParams& p, int64_t place) {
  using A = kernel::Accumulator<T>;
  constexpr int64_t kAhead = 8;
  constexpr int64_t kLine = segment::cpu::kCacheLine / sizeof(T);
  const Edge edge = sorted_edge(p, place);
  const int64_t width = p.heads * p.channels;
  const int64_t coming = sorted_edge(p, std::min(place + kAhead, p.edges - 1)).source;
  for (int64_t column = 0; column < std::min(width, 16 * kLine); column += kLine) {
    kernel::prefetch(static_cast<const T*>(p.sources) + (coming * width + column));
  }
  for (int64_t head = 0; head < p.heads; ++head) {
    A dot = 0;
    int64_t channel = 0;
    if constexpr (W::kLanes > 1) {
      typename W::template Pack<A> sums{};
      for (; channel + W::kLanes <= p.channels; channel += W::kLanes) {
        sums += edge_products<T, W>(p, edge, head, channel);
      }
      for (int lane = 0; lane < W::kLanes; ++lane) {
        dot += sums[lane];
      }
    }
    for (; channel < p.channels; ++channel) {
      dot += edge_products<T, kernel::cpu::Simd<1>>(p, edge, head, channel);
    }
    store_dot(p, edge, head, dot);
  }
}

}  // namespace

void run(const SddmmParams& params, const kernel::CpuContext& /*context*/) {
  kernel::visit_floating(params.dtype, [&](auto element) {
    using T = decltype(element);
    segment::cpu::visit_lanes<T, true>(params.channels, [&](auto lanes) {
      using W = decltype(lanes);
      segment::cpu::run_tasks<W>(params.edges, params.heads * params.channels,
                                 [&](int64_t place) { sddmm_kernel<T, W>(params, place); });
    });
  });
}

void run(const DegreeParams& params, const kernel::CpuContext& context) {
  for (int64_t node = 0; node < params.nodes; ++node) {
    check_degree(params, node, context.faults);
  }
}

}  // namespace offgrid::graph
