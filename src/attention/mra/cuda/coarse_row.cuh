// MRA-2's softmax over the tokens of the pairs that the selection leaves in one row.
#pragma once

#include "core/kernel/cuda/warp.cuh"

namespace offgrid::attention {

using namespace kernel::cuda;

// The threads that share a row.
struct WarpTeam {
  template <class A>
  static __device__ __forceinline__ A max(A value) {
    return warp_max(value);
  }
  template <class A>
  static __device__ __forceinline__ A sum(A value) {
    return warp_sum(value);
  }
  static __device__ __forceinline__ bool leads() { return lane_id() == 0; }
};

// A team calls this. each_pair(body) calls body(column, logit, tokens) for a thread's share of the
// row, with no tokens for a pair that is not coarse.
template <class Team = WarpTeam, class A, class EachPair>
__device__ __forceinline__ void weigh_row(const EachPair& each_pair, A* weights, A* lse) {
  A highest = -kernel::kInfinity<A>;
  each_pair([&](int, A logit, A tokens) { highest = tokens > 0 ? fmax(highest, logit) : highest; });
  highest = Team::max(highest);
  const auto weight = [&](A logit, A tokens) {
    return tokens > 0 ? tokens * exp(logit - highest) : 0;
  };
  A total = 0;
  each_pair([&](int, A logit, A tokens) { total += weight(logit, tokens); });
  total = Team::sum(total);
  const A factor = total == 0 ? 0 : 1 / total;
  each_pair(
      [&](int column, A logit, A tokens) { weights[column] = weight(logit, tokens) * factor; });
  if (Team::leads()) {
    *lse = highest + log(total);
  }
}

}  // namespace offgrid::attention
