// Rotary positions. An item is one vector of pairs, or of features that pass through, in a few
// heads of one token. It works out its angles once for those heads, so there is no table to read.
#pragma once

#include <cmath>

#include "transformer/kernels.h"

namespace offgrid::transformer {

struct Rotate {
  static constexpr bool kReducesRows = false;

  struct Operand {
    const void* source;
    void* target;
    int64_t source_strides[4];
    int64_t target_strides[4];
    int heads;
  };

  Operand operands[2];
  int heads_per_item;
  int64_t tokens;
  int features;
  int pairs;
  bool interleaved;  // only with one lane
  kernel::IndexView positions;
  int64_t position_stride;  // between samples
  double direction;         // -1 turns back
  double log2_ratio;        // from one pair's frequency to the next
  double ratio;
  // Llama3Scaling, for a frequency in turns: u = clamp(slope f + intercept, 0, 1).
  double slope;
  double intercept;
  double inverse_factor;

  [[nodiscard]] OFFGRID_SHARED_FN int heads() const {
    return operands[0].heads + operands[1].heads;
  }
  [[nodiscard]] OFFGRID_SHARED_FN int head_sets() const {
    return kernel::ceil_div(heads(), heads_per_item);
  }
  [[nodiscard]] OFFGRID_SHARED_FN int vectors(int lanes) const {
    return (features - pairs) / lanes;
  }

  template <class T, class W, class Team>
  OFFGRID_KERNEL_FN void apply(int64_t item, const FaultSink& /*faults*/) const {
    using A = kernel::Accumulator<T>;
    const int per_token = head_sets() * vectors(W::kLanes);
    const int64_t sample = item / per_token / tokens;
    const int64_t token = item / per_token % tokens;
    const auto within = static_cast<int>(item % per_token);
    const int first_head = within / vectors(W::kLanes) * heads_per_item;
    const int pair = within % vectors(W::kLanes) * W::kLanes;
    const bool turns = pair < pairs;

    auto cosines = W::template splat<A>(1);
    auto sines = W::template splat<A>(0);
    if (turns) {
      constexpr double kTurnsPerRadian = 0.15915494309189535;
      const double position =
          direction * static_cast<double>(positions[sample * position_stride + token]);
      double frequency = std::exp2(log2_ratio * pair) * kTurnsPerRadian;
      // Whole turns are dropped in float64, so that distant positions lose no accuracy.
      const auto fractions = W::each(sines, [&](A /*zero*/) {
        const double u = kernel::clamp(slope * frequency + intercept, 0.0, 1.0);
        const double angle = position * frequency * (u + (1 - u) * inverse_factor);
        frequency *= ratio;
        return static_cast<A>(angle - std::rint(angle));
      });
      cosines = W::each(fractions, [](A fraction) { return cos_of_turns(fraction); });
      sines = W::each(fractions, [](A fraction) { return sin_of_turns(fraction); });
    }
    const int first = !turns ? pairs + pair : pair * (interleaved ? 2 : 1);
    const int second = first + (interleaved ? 1 : pairs);
    for (int i = first_head; i < kernel::min(first_head + heads_per_item, heads()); ++i) {
      const Operand& x = operands[i < operands[0].heads ? 0 : 1];
      const int head = i < operands[0].heads ? i : i - operands[0].heads;
      const auto place = [&](const int64_t (&strides)[4], int feature) {
        return sample * strides[0] + head * strides[1] + token * strides[2] + feature * strides[3];
      };
      const auto load = [&](int feature) {
        return W::template load<A>(static_cast<const T*>(x.source) +
                                   place(x.source_strides, feature));
      };
      T* target = static_cast<T*>(x.target);
      const auto a = load(first);
      if (turns) {
        const auto b = load(second);
        W::store(target + place(x.target_strides, first), a * cosines - b * sines);
        W::store(target + place(x.target_strides, second), b * cosines + a * sines);
      } else {
        W::store(target + place(x.target_strides, first), a);
      }
    }
  }

 private:
#ifdef __CUDACC__
  static OFFGRID_KERNEL_FN float cos_of_turns(float turns) { return cospif(2 * turns); }
  static OFFGRID_KERNEL_FN float sin_of_turns(float turns) { return sinpif(2 * turns); }
  static OFFGRID_KERNEL_FN double cos_of_turns(double turns) { return cospi(2 * turns); }
  static OFFGRID_KERNEL_FN double sin_of_turns(double turns) { return sinpi(2 * turns); }
#else
  template <class A>
  static A cos_of_turns(A turns) {
    return static_cast<A>(std::cos(2 * M_PI * turns));
  }
  template <class A>
  static A sin_of_turns(A turns) {
    return static_cast<A>(std::sin(2 * M_PI * turns));
  }
#endif
};

}  // namespace offgrid::transformer
