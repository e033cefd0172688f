// MRA-2's table of coarse logits: the selection, and the softmax over what it leaves.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <vector>

#include "attention/mra/rules.h"
#include "core/kernel/cpu/parallel.h"

namespace offgrid::attention {
namespace {

template <class A>
void select(const SelectParams& p, int64_t matrix) {
  using Key = kernel::Bits<sizeof(A)>;
  const int64_t n = p.table.tiles;
  const int32_t* counts = p.table.counts + matrix * n;
  std::vector<Key> keys(n * n);
  for (int row = 0; row < n; ++row) {
    const A* logits = static_cast<const A*>(p.table.logits) + (matrix * n + row) * n;
    A highest = -kernel::kInfinity<A>;
    for (int column = 0; column < n; ++column) {
      highest = counts[column] > 0 ? std::max(highest, logits[column]) : highest;
    }
    for (int column = 0; counts[row] > 0 && column < n; ++column) {
      keys[row * n + column] =
          counts[column] > 0 ? selection_key(p, row, column, logits[column], highest) : 0;
    }
  }
  uint32_t* bits = p.table.bits + matrix * n * tiles_in(n);
  std::fill_n(bits, n * tiles_in(n), 0);
  const int64_t live = n - std::count(counts, counts + n, 0);
  const int64_t budget = std::min(p.budget, live * live);
  if (budget == 0) {
    return;
  }
  std::vector<Key> ranked = keys;
  std::ranges::nth_element(ranked, ranked.begin() + budget - 1, std::greater());
  const Key threshold = ranked[budget - 1];
  int64_t ties = std::count(ranked.begin(), ranked.begin() + budget, threshold);
  for (int64_t i = 0; i < n * n; ++i) {
    if (keys[i] > threshold || (keys[i] == threshold && ties-- > 0)) {
      bits[i / n * tiles_in(n) + i % n / kTile] |= 1U << (i % n % kTile);
    }
  }
}

template <class A>
void weigh(const CoarseWeightsParams& p, int64_t row) {
  const int64_t n = p.table.tiles;
  const int32_t* counts = p.table.counts + row / n * n;
  A* logits = static_cast<A*>(p.table.logits) + row * n;
  const auto is_coarse = [&](int64_t column) {
    return counts[row % n] > 0 && counts[column] > 0 &&
           !has_bit(p.table.bits + row * tiles_in(n), column);
  };
  A highest = -kernel::kInfinity<A>;
  for (int64_t column = 0; column < n; ++column) {
    highest = is_coarse(column) ? std::max(highest, logits[column]) : highest;
  }
  A total = 0;
  for (int64_t column = 0; column < n; ++column) {
    logits[column] =
        is_coarse(column) ? static_cast<A>(counts[column]) * std::exp(logits[column] - highest) : 0;
    total += logits[column];
  }
  std::for_each_n(logits, n, [&](A& weight) { weight /= total == 0 ? 1 : total; });
  static_cast<A*>(p.lse)[row] = highest + std::log(total);
}

}  // namespace

void run(const SelectParams& params, const kernel::CpuContext& context) {
  kernel::cpu::parallel_for(params.table.matrices, 1, [&](int64_t begin, int64_t end) {
    for (int64_t matrix = begin; matrix < end; ++matrix) {
      (params.table.is_double ? select<double> : select<float>)(params, matrix);
    }
  });
  if (params.lse != nullptr) {
    run(CoarseWeightsParams{params.table, params.lse}, context);
  }
}

void run(const CoarseWeightsParams& params, const kernel::CpuContext& /*context*/) {
  kernel::cpu::parallel_for(
      params.table.matrices * params.table.tiles, 64, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          (params.table.is_double ? weigh<double> : weigh<float>)(params, row);
        }
      });
}

}  // namespace offgrid::attention
