// The score policy: how a dot product q . k becomes a score. Arrays are in the accumulator's type.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/kernel/dtype.h"

namespace offgrid::attention {

// [batch or 1, heads or 1, ...], or null.
struct HeadArray {
  const void* data;
  int64_t batch_stride;
  int64_t head_stride;

  template <class A>
  [[nodiscard]] OFFGRID_KERNEL_FN A at(int sample, int head, int i, A otherwise) const {
    return data != nullptr
               ? static_cast<const A*>(data)[sample * batch_stride + head * head_stride + i]
               : otherwise;
  }
};

template <class A>
struct CappedScore {
  A score;
  A derivative;  // of the cap alone
};

// score = softcap tanh(scale dot / softcap) - slope |position - key| + key_bias
struct ScoreMod {
  double scale;
  double softcap;  // 0 for none
  double scale_over_cap;
  HeadArray alibi_slopes;
  HeadArray key_bias;
  HeadArray sinks;  // a logit without a value, from which the softmax starts

  [[nodiscard]] OFFGRID_SHARED_FN bool only_scales() const {
    return softcap == 0 && alibi_slopes.data == nullptr && key_bias.data == nullptr;
  }

  // scale dot, times `unit`, which lets a kernel work in base 2 at no cost. `dot` is an A, or a
  // vector of them.
  template <class A, class Dot>
  [[nodiscard]] OFFGRID_KERNEL_FN Dot score(Dot dot, A unit = 1) const {
    return dot * (static_cast<A>(scale) * unit);
  }

  // That of `score`. It is the same for every pair, so it multiplies dQ and dK once, at the end.
  template <class A>
  [[nodiscard]] OFFGRID_KERNEL_FN A derivative() const {
    return static_cast<A>(scale);
  }

  // `caps` is softcap > 0, which a caller may know as a constant.
  template <class A>
  [[nodiscard]] OFFGRID_KERNEL_FN CappedScore<A> capped(A dot, bool caps) const {
    if (!caps) {
      return {score<A>(dot), 1};
    }
    const A ratio = std::tanh(dot * static_cast<A>(scale_over_cap));
    return {ratio * static_cast<A>(softcap), 1 - ratio * ratio};
  }

  // What is added after the cap.
  template <class A>
  [[nodiscard]] OFFGRID_KERNEL_FN A bias(int sample, int head, int position, int key) const {
    const int distance = position < key ? key - position : position - key;
    return key_bias.at<A>(sample, head, key, 0) -
           alibi_slopes.at<A>(sample, head, 0, 0) * static_cast<A>(distance);
  }

  template <class A>
  [[nodiscard]] OFFGRID_KERNEL_FN A sink(int head) const {
    return sinks.at<A>(0, head, 0, -kernel::kInfinity<A>);
  }
};

}  // namespace offgrid::attention
