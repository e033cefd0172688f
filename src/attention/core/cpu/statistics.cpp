// delta = out . dout - dlse for each query, stored beside its lse.
#include <cstdint>
#include <numeric>

#include "attention/core/cpu/each_tile.h"

namespace offgrid::attention {

void run(const StatisticsParams& params, const kernel::CpuContext& /*context*/) {
  const StatisticsParams& p = params;
  each_tile(
      p.dtype, p.batch, p.heads, p.length, p.head_dim_v,
      [&]<class T, class A>(T, int64_t tile, int64_t sample, int64_t head, int first, A* buffer) {
        for (int i = 0; i < kTile; ++i) {
          const int64_t query = (sample * p.heads + head) * p.length + first + i;
          const A lse =
              first + i < p.length ? static_cast<const A*>(p.lse)[query] : -kernel::kInfinity<A>;
          Statistics<A> result{.lse = kernel::kInfinity<A>, .delta = 0};
          if (lse != -kernel::kInfinity<A>) {
            cpu::widen(p.out.at<const T>(sample, head, first + i), p.head_dim_v, buffer);
            cpu::widen(p.dout.at<const T>(sample, head, first + i), p.head_dim_v,
                       buffer + p.head_dim_v);
            const A dlse = p.dlse != nullptr ? static_cast<const A*>(p.dlse)[query] : 0;
            result = {.lse = lse,
                      .delta = std::transform_reduce(buffer, buffer + p.head_dim_v,
                                                     buffer + p.head_dim_v, A{0}) -
                               dlse};
          }
          static_cast<Statistics<A>*>(p.statistics)[tile * kTile + i] = result;
        }
      });
}

}  // namespace offgrid::attention
