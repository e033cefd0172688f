// Joins partial results. A thread owns whole rows.
#include <algorithm>
#include <cmath>
#include <vector>

#include "attention/core/cpu/panel.h"

namespace offgrid::attention {
namespace {

template <class T, class A>
void merge_row(const MergeParams& p, const MergeParams::Row& row, std::vector<A>& sum) {
  const auto* lse = static_cast<const A*>(p.partials.lse);
  const auto each_part = [&](const auto& body) {
    for (int part = 0; part < p.parts; ++part) {
      if (row.has(part)) {
        body(row.first_partial + int64_t{part} * p.group);
      }
    }
  };
  A largest = -kernel::kInfinity<A>;
  if (lse != nullptr) {
    each_part([&](int64_t partial) { largest = std::max(largest, lse[partial]); });
  }
  const A shift = largest == -kernel::kInfinity<A> ? 0 : largest;
  A total = 0;
  std::ranges::fill(sum, 0);
  each_part([&](int64_t partial) {
    const A weight = lse != nullptr ? std::exp(lse[partial] - shift) : 1;
    total += weight;
    const T* features = static_cast<const T*>(p.partials.rows) + partial * p.features;
    for (int d = 0; d < p.features; ++d) {
      sum[d] += weight * cpu::One::load<A>(features + d);
    }
  });
  const A factor = lse != nullptr && total != 0 ? 1 / total : 1;
  for (int d = 0; d < p.features; ++d) {
    cpu::One::store(p.out.at<T>(row.sample, row.head, row.query) + d, sum[d] * factor);
  }
  if (lse != nullptr) {
    static_cast<A*>(
        p.lse)[p.queries.head_index(row.sample, row.head) * p.queries.length + row.query] =
        shift + std::log(total);
  }
}

}  // namespace

void run(const MergeParams& params, const kernel::CpuContext& /*context*/) {
  kernel::visit_floating(params.dtype, [&]<class T>(T) {
    kernel::cpu::parallel_for(int64_t{params.lists} * params.group, 64,
                              [&](int64_t begin, int64_t end) {
                                std::vector<kernel::Accumulator<T>> sum(params.features);
                                for (int64_t i = begin; i < end; ++i) {
                                  merge_row<T>(params, params.row(static_cast<int>(i)), sum);
                                }
                              });
  });
}

}  // namespace offgrid::attention
