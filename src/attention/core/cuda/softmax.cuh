// The online softmax (Milakov and Gimelshein, 2018) of a lane's two queries, in base 2. The four
// lanes of a group share those queries, and each sums its own columns until the end.
#pragma once

#include "attention/core/kernels.h"
#include "core/kernel/cuda/acc_tile.cuh"
#include "core/kernel/cuda/warp.cuh"

namespace offgrid::attention {

using namespace kernel::cuda;

// Scores and lse are held times log2(e), so that exp is one instruction: exp2_approx.
constexpr float kLog2OfE = 1.4426950408889634F;  // NOLINT(modernize-use-std-numbers): C++17
constexpr float kInfinity = kernel::kInfinity<float>;

// The statistics of the query in a column, with lse in base 2. One load serves the lane's two
// neighbouring columns.
__device__ __forceinline__ Statistics<float> of_column(const Statistics<float>* statistics,
                                                       AccIndex i) {
  const Float4 pair = *reinterpret_cast<const Float4*>(statistics + AccIndex{i.tile, 0}.column());
  const float lse = pair.lane[i.element % 2 * 2];
  const float delta = pair.lane[i.element % 2 * 2 + 1];
  return {lse * kLog2OfE, delta};
}

class OnlineSoftmax {
 public:
  // Keys that were seen before, or a sink, count as one whose score is their lse, and so whose P
  // is 1.
  __device__ explicit OnlineSoftmax(const float (&initial_lse)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      row_max_[half] = initial_lse[half] * kLog2OfE;
      row_sum_[half] = initial_lse[half] != -kInfinity && thread_in_group() == 0 ? 1 : 0;
    }
  }

  // Returns P = exp(unit s - row_max), for a positive unit. If row_max moves, it calls
  // rescale(factors) with what the rows of earlier sums must be multiplied by. As in FlashAttention
  // 4, it moves only once a P would pass 2^kSlack, which spares most steps the rescaling.
  template <class Scores, class Rescale>
  __device__ __forceinline__ Scores step(const Scores& s, float unit, const Rescale& rescale) {
    constexpr float kSlack = 4;
    // Four chains, so that each maximum need not wait for the one before.
    Float4 maxima = s.tiles[0];
    s.for_each_index(
        [&](AccIndex i) { maxima.lane[i.element] = fmaxf(maxima.lane[i.element], s[i]); });
    const float largest[]{fmaxf(maxima.lane[0], maxima.lane[1]),
                          fmaxf(maxima.lane[2], maxima.lane[3])};
    if (__any_sync(kWholeWarp, largest[0] * unit > row_max_[0] + kSlack ||
                                       largest[1] * unit > row_max_[1] + kSlack
                                   ? 1
                                   : 0) != 0) {
      float factors[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float old_max = row_max_[half];
        row_max_[half] = warp_max<1, 4>(fmaxf(old_max, largest[half] * unit));
        factors[half] = old_max == -kInfinity ? 0 : exp2_approx(old_max - row_max_[half]);
        row_sum_[half] *= factors[half];
      }
      rescale(factors);
    }
    return Scores::generate([&](AccIndex i) {
      // A row that has seen nothing must not compute -infinity + infinity.
      const float shift = row_max_[i.half()] == -kInfinity ? 0 : row_max_[i.half()];
      const float p = exp2_approx(s[i] * unit - shift);
      row_sum_[i.half()] += p;
      return p;
    });
  }

  // The whole warp calls it.
  [[nodiscard]] __device__ __forceinline__ float lse_in_base_2(int half) const {
    return row_max_[half] + log2f(warp_sum<1, 4>(row_sum_[half]));
  }

  // O = acc_o / row_sum, and calls store_lse(half, row_max + ln(row_sum)) in one lane for each row.
  // A query that saw nothing gets 0 and -infinity.
  template <class Acc, class StoreLse>
  __device__ __forceinline__ void finish(Acc& acc_o, const StoreLse& store_lse) const {
    float inverse_sums[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float row_sum = warp_sum<1, 4>(row_sum_[half]);
      inverse_sums[half] = row_sum == 0 ? 0 : __fdividef(1, row_sum);
      if (thread_in_group() == 0) {
        store_lse(half, row_max_[half] * (1 / kLog2OfE) + logf(row_sum));
      }
    }
    acc_o.scale_rows(inverse_sums);
  }

 private:
  float row_max_[2];
  float row_sum_[2];
};

}  // namespace offgrid::attention
