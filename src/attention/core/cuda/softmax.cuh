// The online softmax (Milakov and Gimelshein, 2018) of a lane's two queries, in base 2. The four
// lanes of a group share those queries, and each sums its own columns until the end.
#pragma once

#include "attention/core/cuda/scores.cuh"

namespace offgrid::attention {

class OnlineSoftmax {
 public:
  // Keys that were seen before count as one whose score is their lse, and so whose P is 1.
  __device__ explicit OnlineSoftmax(float initial_lse) {
    row_max_[0] = row_max_[1] = initial_lse * kLog2OfE;
    row_sum_[0] = row_sum_[1] = initial_lse != -kInfinity && thread_in_group() == 0 ? 1 : 0;
  }

  // Returns P = exp(S - row_max), and rescales `acc_o` if row_max moves. As in FlashAttention 4, it
  // moves only once a P would pass 2^kSlack, which spares most steps the rescaling.
  template <class Scores, class Acc>
  __device__ __forceinline__ Scores step(const Scores& s, Acc& acc_o) {
    constexpr float kSlack = 4;
    float new_max[2]{row_max_[0], row_max_[1]};
    s.for_each_index([&](AccIndex i) { new_max[i.half()] = fmaxf(new_max[i.half()], s[i]); });
    if (ballot(new_max[0] > row_max_[0] + kSlack || new_max[1] > row_max_[1] + kSlack) != 0) {
      float rescale[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float old_max = row_max_[half];
        row_max_[half] = warp_max<1, 4>(new_max[half]);
        rescale[half] = old_max == -kInfinity ? 0 : exp2_approx(old_max - row_max_[half]);
        row_sum_[half] *= rescale[half];
      }
      acc_o.scale_rows(rescale);
    }
    return Scores::generate([&](AccIndex i) {
      // A row that has seen nothing must not compute -infinity + infinity.
      const float shift = row_max_[i.half()] == -kInfinity ? 0 : row_max_[i.half()];
      const float p = exp2_approx(s[i] - shift);
      row_sum_[i.half()] += p;
      return p;
    });
  }

  // Over all columns. The whole warp calls it.
  [[nodiscard]] __device__ __forceinline__ float row_sum(int half) const {
    return warp_sum<1, 4>(row_sum_[half]);
  }

  // In base e.
  [[nodiscard]] __device__ __forceinline__ float row_max(int half) const {
    return row_max_[half] / kLog2OfE;
  }

 private:
  float row_max_[2];
  float row_sum_[2];
};

}  // namespace offgrid::attention
