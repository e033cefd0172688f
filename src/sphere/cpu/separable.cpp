#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/kernel/cpu/parallel.h"
#include "core/kernel/cpu/simd.h"
#include "sphere/kernels.h"

namespace offgrid::sphere {
namespace {

constexpr int kLanes = 8;
using One = kernel::cpu::Simd<1>;
using Simd = kernel::cpu::Simd<kLanes>;

// One result ring: first along latitude, into `blend`, then along longitude.
template <class T, class Sum>
void resample_ring(const SeparableParams& p, int64_t task, std::vector<Sum>& blend) {
  const int64_t row = task % p.target_shape.rows;
  const int64_t length = p.source_shape.columns;
  const T* plane =
      static_cast<const T*>(p.source) + task / p.target_shape.rows * p.source_shape.points();
  std::ranges::fill(blend, 0);
  for (int32_t t = p.rows.starts[row]; t < p.rows.starts[row + 1]; ++t) {
    const T* ring = plane + p.rows.indices[t] * length;
    const auto weight = static_cast<Sum>(p.rows.weights[t]);
    int64_t i = 0;
    for (; i + kLanes <= length; i += kLanes) {
      Simd::put(&blend[i], Simd::fetch(&blend[i]) + weight * Simd::load<Sum>(ring + i));
    }
    for (; i < length; ++i) {
      blend[i] += weight * One::load<Sum>(ring + i);
    }
  }
  for (int64_t column = 0; column < p.target_shape.columns; ++column) {
    Sum sum = 0;
    for (int32_t t = p.columns.starts[column]; t < p.columns.starts[column + 1]; ++t) {
      sum += static_cast<Sum>(p.columns.weights[t]) * blend[p.columns.indices[t]];
    }
    One::store(static_cast<T*>(p.target) + (task * p.target_shape.columns + column), sum);
  }
}

}  // namespace

void run(const SeparableParams& params, const kernel::CpuContext& /*context*/) {
  kernel::visit_floating(params.dtype, [&](auto element) {
    using T = decltype(element);
    kernel::cpu::parallel_for(
        params.planes * params.target_shape.rows, 64, [&](int64_t begin, int64_t end) {
          std::vector<kernel::Accumulator<T>> blend(params.source_shape.columns);
          for (int64_t task = begin; task < end; ++task) {
            resample_ring<T>(params, task, blend);
          }
        });
  });
}

}  // namespace offgrid::sphere
