// The cross entropy of rows of logits. A team owns a row.
#pragma once

#include <cmath>

#include "transformer/kernels.h"

namespace offgrid::transformer {

// Some rows of all the logits, from `first_row` on. The other arrays have every row.
struct LogitRows {
  void* logits;
  int64_t first_row;
  int64_t vocabulary;
  kernel::IndexView targets;
  int64_t ignore_index;
};

// loss = lse - the target's logit, with the online softmax, so that a row is read once.
struct CrossEntropy : LogitRows {
  static constexpr bool kReducesRows = true;

  void* lse;
  void* loss;

  template <class T, class W, class Team>
  OFFGRID_KERNEL_FN void apply(int64_t item, const FaultSink& faults) const {
    using A = kernel::Accumulator<T>;
    constexpr int kBatch = 4;  // loads in flight
    constexpr int kStep = Team::kSize * W::kLanes;
    const T* row = static_cast<const T*>(logits) + item * vocabulary;
    const int64_t target = targets[first_row + item];
    const bool counts = target != ignore_index && kernel::in_range(target, vocabulary);
    const auto shift_for = [](A largest) { return largest == -kernel::kInfinity<A> ? 0 : largest; };
    A largest = -kernel::kInfinity<A>;
    auto sums = W::template splat<A>(0);
    A chosen = 0;
    for (int64_t first = Team::member() * W::kLanes; counts && first < vocabulary;
         first += kBatch * kStep) {
      decltype(sums) values[kBatch];
      A next = largest;
      OFFGRID_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        values[i] = first + i * kStep < vocabulary ? W::template load<A>(row + (first + i * kStep))
                                                   : W::splat(-kernel::kInfinity<A>);
      }
      OFFGRID_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        for_each_lane<W>(values[i], [&](A value) { next = kernel::max(next, value); });
        if (int64_t place = target - first - i * kStep; kernel::in_range(place, W::kLanes)) {
          for_each_lane<W>(values[i], [&](A value) { chosen = place-- == 0 ? value : chosen; });
        }
      }
      const auto shift = W::splat(shift_for(next));
      sums = sums * W::exp_nonpositive(W::splat(largest) - shift);
      OFFGRID_UNROLL
      for (const auto& each : values) {
        sums = sums + W::exp_nonpositive(each - shift);
      }
      largest = next;
    }
    const A shift = shift_for(Team::max(largest));
    const A log_sum = std::log(Team::sum(sum_of_lanes<W, A>(sums) * std::exp(largest - shift)));
    chosen = Team::sum(chosen);
    if (Team::member() == 0) {
      if (!counts && target != ignore_index) {
        faults.report({kernel::FaultKind::kUnknownToken, first_row + item, target, vocabulary});
      }
      static_cast<A*>(lse)[first_row + item] = counts ? shift + log_sum : 0;
      static_cast<A*>(loss)[first_row + item] = counts ? (shift - chosen) + log_sum : 0;
    }
  }
};

// The logits become their gradient, dloss (softmax - one hot). An item is one vector of them.
struct CrossEntropyGradient : LogitRows {
  static constexpr bool kReducesRows = false;

  const void* lse;
  const void* dloss;

  template <class T, class W, class Team>
  OFFGRID_KERNEL_FN void apply(int64_t item, const FaultSink& /*faults*/) const {
    using A = kernel::Accumulator<T>;
    const int64_t row = first_row + item * W::kLanes / vocabulary;
    const int64_t target = targets[row];
    T* values = static_cast<T*>(logits) + item * W::kLanes;
    auto gradient = W::template splat<A>(0);
    if (target != ignore_index) {
      auto softmax = W::exp_nonpositive(W::template load<A>(values) -
                                        W::splat(static_cast<const A*>(lse)[row]));
      if (int64_t place = target - item * W::kLanes % vocabulary;
          kernel::in_range(place, W::kLanes)) {
        softmax = W::each(softmax, [&](A p) { return place-- == 0 ? p - 1 : p; });
      }
      gradient = softmax * W::splat(static_cast<const A*>(dloss)[row]);
    }
    W::store(values, gradient);
  }
};

}  // namespace offgrid::transformer
