// MRA-2's sums over each tile's tokens.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "attention/core/cpu/each_tile.h"
#include "attention/mra/kernels.h"

namespace offgrid::attention {

namespace {

template <class T, class A>
void add_token(const T* token, A weight, int features, A* sums) {
  using Simd = cpu::Simd<A>;
  int d = 0;
  for (; d + cpu::kLanes<A> <= features; d += cpu::kLanes<A>) {
    Simd::put(sums + d, Simd::fetch(sums + d) + weight * Simd::template load<A>(token + d));
  }
  for (; d < features; ++d) {
    sums[d] += weight * cpu::One::load<A>(token + d);
  }
}

}  // namespace

void run(const PoolParams& params, const kernel::CpuContext& /*context*/) {
  const PoolParams& p = params;
  const int64_t all_tiles = p.batch * p.sequence.heads * tiles_in(p.sequence.length);
  each_tile(p.dtype, p.batch, p.sequence.heads, p.sequence.length, p.features,
            [&]<class T, class A>(T, int64_t tile, int64_t sample, int64_t head, int first, A*) {
              for (int tensor = 0; tensor < p.tensors; ++tensor) {
                const Tokens tokens = std::array{p.q, p.k, p.v}[tensor];
                A* mean = static_cast<A*>(p.means) + (tensor * all_tiles + tile) * p.features;
                std::fill_n(mean, p.features, 0);
                int count = 0;
                for (int token = first; token < first + kTile; ++token) {
                  if (p.sequence.is_real(sample, token)) {
                    add_token(tokens.at<const T>(sample, head, token), A{1}, p.features, mean);
                    ++count;
                  }
                }
                std::for_each_n(mean, p.features,
                                [&](A& sum) { sum /= static_cast<A>(std::max(count, 1)); });
                p.counts[tile] = count;
              }
            });
}

void run(const CoarseGradientParams& params, const kernel::CpuContext& context) {
  const CoarseGradientParams& p = params;
  run(static_cast<const StatisticsParams&>(p), context);
  each_tile(p.dtype, p.batch, p.queries.heads, p.queries.length, p.head_dim_v,
            [&]<class T, class A>(T, int64_t tile, int64_t sample, int64_t head, int first, A*) {
              A* sums = static_cast<A*>(p.grad_sums) + tile * p.head_dim_v;
              std::fill_n(sums, p.head_dim_v, 0);
              A delta_sum = 0;
              for (int i = 0; i < kTile; ++i) {
                if (p.queries.is_real(sample, first + i)) {
                  const Statistics<A> query =
                      static_cast<const Statistics<A>*>(p.statistics)[tile * kTile + i];
                  const A share = std::exp(static_cast<const A*>(p.coarse_lse)[tile] - query.lse);
                  add_token(p.dout.at<const T>(sample, head, first + i), share, p.head_dim_v, sums);
                  delta_sum += share * query.delta;
                }
              }
              static_cast<A*>(p.delta_sums)[tile] = delta_sum;
            });
}

}  // namespace offgrid::attention
