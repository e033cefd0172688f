// The small sums around fused attention: over a query's features, and over a tile's tokens.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "attention/cpu/panel.h"

namespace offgrid::attention {
namespace {

// Calls body(element, tile, sample, head, first_token, buffer), where the buffer has 2 * features
// numbers.
template <class Body>
void each_tile(DType dtype, int64_t batch, int heads, int length, int features, const Body& body) {
  const int64_t tiles = tiles_in(length);
  kernel::visit_floating(dtype, [&](auto element) {
    kernel::cpu::parallel_for(batch * heads * tiles, 8, [&](int64_t begin, int64_t end) {
      std::vector<kernel::Accumulator<decltype(element)>> buffer(2 * features);
      kernel::cpu::vectorised([&] {
        for (int64_t tile = begin; tile < end; ++tile) {
          body(element, tile, tile / tiles / heads, tile / tiles % heads,
               static_cast<int>(tile % tiles * kTile), buffer.data());
        }
      });
    });
  });
}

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

void run(const StatisticsParams& params, const kernel::CpuContext& /*context*/) {
  const StatisticsParams& p = params;
  each_tile(
      p.dtype, p.batch, p.heads, p.length, p.features,
      [&]<class T, class A>(T, int64_t tile, int64_t sample, int64_t head, int first, A* buffer) {
        for (int i = 0; i < kTile; ++i) {
          const int64_t query = (sample * p.heads + head) * p.length + first + i;
          const A lse =
              first + i < p.length ? static_cast<const A*>(p.lse)[query] : -kernel::kInfinity<A>;
          Statistics<A> result{.lse = kernel::kInfinity<A>, .delta = 0};
          if (lse != -kernel::kInfinity<A>) {
            cpu::widen(p.output.at<const T>(sample, head, first + i), p.features, buffer);
            cpu::widen(p.grad_output.at<const T>(sample, head, first + i), p.features,
                       buffer + p.features);
            const A slope = p.grad_lse != nullptr ? static_cast<const A*>(p.grad_lse)[query] : 0;
            result = {.lse = lse,
                      .delta = std::transform_reduce(buffer, buffer + p.features,
                                                     buffer + p.features, A{0}) -
                               slope};
          }
          static_cast<Statistics<A>*>(p.statistics)[tile * kTile + i] = result;
        }
      });
}

void run(const PoolParams& params, const kernel::CpuContext& /*context*/) {
  const PoolParams& p = params;
  const int64_t all_tiles = p.batch * p.side.heads * tiles_in(p.side.length);
  each_tile(p.dtype, p.batch, p.side.heads, p.side.length, p.features,
            [&]<class T, class A>(T, int64_t tile, int64_t sample, int64_t head, int first, A*) {
              for (int tensor = 0; tensor < p.tensors; ++tensor) {
                const Tokens tokens = std::array{p.side.first, p.side.second, p.third}[tensor];
                A* mean = static_cast<A*>(p.means) + (tensor * all_tiles + tile) * p.features;
                std::fill_n(mean, p.features, 0);
                int count = 0;
                for (int token = first; token < first + kTile; ++token) {
                  if (p.side.is_real(sample, token)) {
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
  each_tile(p.dtype, p.batch, p.queries.heads, p.queries.length, p.features,
            [&]<class T, class A>(T, int64_t tile, int64_t sample, int64_t head, int first, A*) {
              A* sums = static_cast<A*>(p.grad_sums) + tile * p.features;
              std::fill_n(sums, p.features, 0);
              A delta_sum = 0;
              for (int i = 0; i < kTile; ++i) {
                if (p.queries.is_real(sample, first + i)) {
                  const Statistics<A> query =
                      static_cast<const Statistics<A>*>(p.statistics)[tile * kTile + i];
                  const A share = std::exp(static_cast<const A*>(p.coarse_lse)[tile] - query.lse);
                  add_token(p.queries.second.at<const T>(sample, head, first + i), share,
                            p.features, sums);
                  delta_sum += share * query.delta;
                }
              }
              static_cast<A*>(p.delta_sums)[tile] = delta_sum;
            });
}

}  // namespace offgrid::attention
