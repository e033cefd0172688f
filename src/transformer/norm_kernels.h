// RMSNorm of x + residual. With s for that sum, r = 1 / sqrt(mean(s^2) + eps) and n = r s:
//
//   y = weight n        ds = r (g - n mean(g n)), where g = weight dy        dweight = sum of dy n
//
// T is the type of s. A team owns a row, and reads it twice, the second time from the cache.
#pragma once

#include <cmath>

#include "core/kernel/any_array.h"
#include "transformer/kernels.h"

namespace offgrid::transformer {

using kernel::AnyArray;

struct NormForward {
  static constexpr bool kReducesRows = true;

  int64_t width;
  double eps;
  AnyArray x;
  AnyArray residual;
  AnyArray weight;
  AnyArray y;
  AnyArray sum;
  void* factors;  // r

  template <class T, class W, class Team>
  OFFGRID_KERNEL_FN void apply(int64_t row, const FaultSink& /*faults*/) const {
    using A = kernel::Accumulator<T>;
    const auto sum_at = [&](int64_t i) {
      const auto values = x.load<W, A>(row * width + i);
      return residual.data == nullptr
                 ? values
                 : W::template rounded<T>(values + residual.load<W, A>(row * width + i));
    };
    auto squares = W::template splat<A>(0);
    for (int64_t i = Team::member() * W::kLanes; i < width; i += Team::kSize * W::kLanes) {
      if (row == 0) {
        weight.prefetch<A>(i);  // in decoding it has left the cache since the last step
      }
      const auto s = sum_at(i);
      squares = squares + s * s;
    }
    const A factor = 1 / std::sqrt(Team::sum(sum_of_lanes<W, A>(squares)) / static_cast<A>(width) +
                                   static_cast<A>(eps));
    for (int64_t i = Team::member() * W::kLanes; i < width; i += Team::kSize * W::kLanes) {
      const auto s = sum_at(i);
      y.store<W, A>(row * width + i,
                    weight.load<W, A>(i) * W::template rounded<T>(s * W::splat(factor)));
      sum.store<W, A>(row * width + i, s);
    }
    if (Team::member() == 0) {
      static_cast<A*>(factors)[row] = factor;
    }
  }
};

struct NormBackward {
  static constexpr bool kReducesRows = true;

  int64_t width;
  AnyArray dy;
  AnyArray dsum;  // from the sum's other uses
  AnyArray sum;
  AnyArray weight;
  const void* factors;
  AnyArray ds[2];  // the same values, in the dtypes of x and of the residual

  template <class T, class W, class Team>
  OFFGRID_KERNEL_FN void apply(int64_t row, const FaultSink& /*faults*/) const {
    using A = kernel::Accumulator<T>;
    const auto factor = W::splat(static_cast<const A*>(factors)[row]);
    const auto g_at = [&](int64_t i) {
      return dy.load<W, A>(row * width + i) * weight.load<W, A>(i);
    };
    const auto n_at = [&](int64_t i) { return sum.load<W, A>(row * width + i) * factor; };
    auto products = W::template splat<A>(0);
    for (int64_t i = Team::member() * W::kLanes; i < width; i += Team::kSize * W::kLanes) {
      products = products + g_at(i) * n_at(i);
    }
    const auto mean = W::splat(Team::sum(sum_of_lanes<W, A>(products)) / static_cast<A>(width));
    for (int64_t i = Team::member() * W::kLanes; i < width; i += Team::kSize * W::kLanes) {
      auto gradient = factor * (g_at(i) - n_at(i) * mean);
      if (dsum.data != nullptr) {
        gradient = gradient + dsum.load<W, A>(row * width + i);
      }
      ds[0].store<W, A>(row * width + i, gradient);
      ds[1].store<W, A>(row * width + i, gradient);
    }
  }
};

// An item is one vector of columns in kRows rows. The host adds up the parts.
struct NormWeightGradient {
  static constexpr bool kReducesRows = false;
  static constexpr int kRows = 16;

  int64_t rows;
  int64_t width;
  AnyArray dy;
  const void* sum;
  const void* factors;
  void* parts;  // [rows / kRows, width]

  template <class T, class W, class Team>
  OFFGRID_KERNEL_FN void apply(int64_t item, const FaultSink& /*faults*/) const {
    using A = kernel::Accumulator<T>;
    const int64_t part = item * W::kLanes / width;
    const int64_t column = item * W::kLanes % width;
    auto total = W::template splat<A>(0);
    for (int64_t row = part * kRows; row < kernel::min((part + 1) * kRows, rows); ++row) {
      const auto n = W::template load<A>(static_cast<const T*>(sum) + (row * width + column)) *
                     W::splat(static_cast<const A*>(factors)[row]);
      total = total + n * dy.load<W, A>(row * width + column);
    }
    W::store(static_cast<A*>(parts) + item * W::kLanes, total);
  }
};

}  // namespace offgrid::transformer
