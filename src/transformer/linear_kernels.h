// A few rows times several weights, as in a step of decoding. It only streams the weights. A team
// owns one output feature of all rows.
#pragma once

#include "transformer/kernels.h"

namespace offgrid::transformer {

struct ProjectFewRows {
  static constexpr bool kReducesRows = true;
  static constexpr int kMaxRows = 4;
  static constexpr int kMaxWeights = 3;

  struct Weight {
    const void* matrix;
    const void* bias;  // or null
    int64_t outputs;
  };

  const void* x;
  int rows;
  int64_t inputs;
  Weight weights[kMaxWeights];
  int64_t outputs;  // of all weights
  void* y;

  template <class T, class W, class Team>
  OFFGRID_KERNEL_FN void apply(int64_t output, const FaultSink& /*faults*/) const {
    using A = kernel::Accumulator<T>;
    using Pack = typename W::template Pack<A>;
    constexpr int kBatch = 3;  // loads in flight
    constexpr int kStep = Team::kSize * W::kLanes;
    int which = 0;
    int64_t feature = output;
    while (feature >= weights[which].outputs) {
      feature -= weights[which++].outputs;
    }
    const T* matrix_row = static_cast<const T*>(weights[which].matrix) + feature * inputs;
    const auto* bias = static_cast<const T*>(weights[which].bias);
    // Rows after the first find the weights in the cache.
    for (int row = 0; row < rows; ++row) {
      Pack sums = W::template splat<A>(0);
      for (int64_t first = Team::member() * W::kLanes; first < inputs; first += kBatch * kStep) {
        typename W::template Raw<T> factors[kBatch][2]{};
        OFFGRID_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          if (const int64_t column = first + i * kStep; column < inputs) {
            factors[i][0] = W::fetch(matrix_row + column);
            factors[i][1] = W::fetch(static_cast<const T*>(x) + (row * inputs + column));
          }
        }
        OFFGRID_UNROLL
        for (const auto& pair : factors) {
          sums = sums + W::template widen<A, T>(pair[0]) * W::template widen<A, T>(pair[1]);
        }
      }
      const A sum = Team::sum(sum_of_lanes<W, A>(sums));
      if (Team::member() == 0) {
        using One = typename Team::OneLane;
        One::store(static_cast<T*>(y) + (row * outputs + output),
                   bias != nullptr ? One::splat(sum) + One::template load<A>(bias + feature)
                                   : One::splat(sum));
      }
    }
  }
};

}  // namespace offgrid::transformer
