// MRA-2's softmax over the tokens of the pairs that the selection leaves in one row.
#pragma once

#include "core/kernel/cuda/warp.cuh"

namespace offgrid::attention {

using namespace kernel::cuda;

// A warp calls this. each_pair(body) calls body(column, logit, tokens) for a lane's share of the
// row, with no tokens for a pair that is not coarse.
template <class A, class EachPair>
__device__ __forceinline__ void weigh_row(const EachPair& each_pair, A* weights, A* lse) {
  A highest = -kernel::kInfinity<A>;
  each_pair([&](int, A logit, A tokens) { highest = tokens > 0 ? fmax(highest, logit) : highest; });
  highest = warp_max(highest);
  const auto weight = [&](A logit, A tokens) {
    return tokens > 0 ? tokens * exp(logit - highest) : 0;
  };
  A total = 0;
  each_pair([&](int, A logit, A tokens) { total += weight(logit, tokens); });
  total = warp_sum(total);
  const A factor = total == 0 ? 0 : 1 / total;
  each_pair(
      [&](int column, A logit, A tokens) { weights[column] = weight(logit, tokens) * factor; });
  if (thread_in_warp() == 0) {
    *lse = highest + log(total);
  }
}

}  // namespace offgrid::attention
