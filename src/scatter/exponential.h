// logsumexp, softmax and log_softmax, forward and backward, for both engines.
#pragma once

#include <cmath>
#include <cstdint>

#include "scatter/functors.h"

namespace offgrid::scatter {

// One pass finds the maximum and the sum of exponentials relative to it. The forward of logsumexp
// ends here; every other user leaves a shift and a scale for Exponentiate.
template <class T, class W>
struct SumOfExponentials : SourceReader<T, W> {
  using Base = SourceReader<T, W>;
  using typename Base::A, typename Base::Values, typename Base::Pack;

  struct State {
    Pack highest;
    Pack sum;  // NaN once a member is
  };

  static OFFGRID_KERNEL_FN State identity() {
    return {Values::splat(-kernel::kInfinity<A>), Values::splat(0)};
  }
  static OFFGRID_KERNEL_FN void add(State& state, typename Base::Row row, uint32_t /*position*/) {
    state = merge(state, {Values::widen(row), Values::splat(1)});
  }
  static OFFGRID_KERNEL_FN State merge(const State& earlier, const State& later) {
    const auto rises = later.highest > earlier.highest;
    const Pack highest = W::select(rises, later.highest, earlier.highest);
    const Pack lower = W::select(rises, earlier.highest, later.highest);
    // Equal infinities are 0 apart.
    const Pack ratio =
        W::exp_nonpositive(W::select(lower == highest, Values::splat(0), lower - highest));
    return {highest, W::select(rises, earlier.sum, later.sum) * ratio +
                         W::select(rises, later.sum, earlier.sum)};
  }

  OFFGRID_KERNEL_FN void finish(const State& members, const Group& group) const {
    const StatisticParams& p = this->params;
    if (p.shift != nullptr) {
      this->keep(conclude(members, group), group);
      return;
    }
    const State state = with_start(members, group);
    const bool is_empty = group.count == 0 && p.start == nullptr;
    Values::store(p.out, group.offset,
                  is_empty ? Values::splat(p.fill.as<A>()) : state.highest + log_of(state.sum));
  }

  [[nodiscard]] OFFGRID_KERNEL_FN typename Base::Shared conclude(const State& members,
                                                                 const Group& group) const {
    const StatisticParams& p = this->params;
    const Pack weight = p.grad != nullptr ? Values::load(p.grad, group.offset) : Values::splat(1);
    return shift_and_scale(with_start(members, group), weight,
                           p.statistic == Statistic::kLogSoftmax);
  }

  // A group of -inf alone is not shifted, which makes its softmax 0. With +inf in it, the formula
  // gives NaN throughout.
  static OFFGRID_KERNEL_FN typename Base::Shared shift_and_scale(const State& state, Pack weight,
                                                                 bool takes_log) {
    const Pack infinity = Values::splat(kernel::kInfinity<A>);
    const Pack zero = Values::splat(0);
    const Pack shift = W::select(state.highest == zero - infinity, zero, state.highest);
    const Pack sum =
        W::select(state.highest == infinity, Values::splat(kernel::kNotANumber<A>), state.sum);
    return {shift, takes_log ? log_of(sum) : W::quick_divide(weight, sum)};
  }

 private:
  [[nodiscard]] OFFGRID_KERNEL_FN State with_start(const State& state, const Group& group) const {
    const void* start = this->params.start;
    return start == nullptr ? state
                            : merge({Values::load(start, group.offset), Values::splat(1)}, state);
  }

  static OFFGRID_KERNEL_FN Pack log_of(Pack x) {
    return W::each(x, [](A lane) { return std::log(lane); });
  }
};

// Softmax, log_softmax, and the backward of logsumexp.
template <class T, class W>
struct Exponentiate : SourceMapper<T, W> {
  using Base = SourceMapper<T, W>;

  OFFGRID_KERNEL_FN void write(int64_t offset, const typename Base::Shared& shared,
                               typename Base::Row row, int64_t /*position*/) const {
    const auto shifted = Base::Values::widen(row) - shared.shift;
    Base::Values::store(this->params.out, offset,
                        this->params.statistic == Statistic::kLogSoftmax
                            ? shifted - shared.scale
                            : W::exp_nonpositive(shifted) * shared.scale);
  }
};

// The sum that the backward pass needs: of g y for softmax, of g for log_softmax. For the latter,
// the shift says whether any y is above -inf.
template <class T, class W>
struct SoftmaxGradientSum : SourceReader<T, W> {
  using Base = SourceReader<T, W>;
  using typename Base::A, typename Base::Values, typename Base::Pack;
  using Input = segment::TwoInputs<T, W>;

  struct State {
    Pack sum;
    Pack live;
  };

  [[nodiscard]] OFFGRID_KERNEL_FN Input input() const {
    return {{this->params.grad}, {this->params.result}};
  }
  static OFFGRID_KERNEL_FN State identity() { return {Values::splat(0), Values::splat(0)}; }
  OFFGRID_KERNEL_FN void add(State& state, const typename Input::Row& row,
                             uint32_t /*position*/) const {
    const Pack g = Values::widen(row.first);
    const Pack y = Values::widen(row.second);
    if (this->params.statistic == Statistic::kLogSoftmax) {
      state = {state.sum + g,
               W::select(y == Values::splat(-kernel::kInfinity<A>), state.live, Values::splat(1))};
    } else {
      state.sum = state.sum + g * y;
    }
  }
  static OFFGRID_KERNEL_FN State merge(const State& earlier, const State& later) {
    return {earlier.sum + later.sum, earlier.live + later.live};
  }
  OFFGRID_KERNEL_FN void finish(const State& state, const Group& group) const {
    this->keep(conclude(state, group), group);
  }
  static OFFGRID_KERNEL_FN typename Base::Shared conclude(const State& state,
                                                          const Group& /*group*/) {
    return {state.live, state.sum};
  }
};

template <class T, class W>
struct SoftmaxGradient : SourceMapper<T, W> {
  using Base = SourceMapper<T, W>;
  using typename Base::Values, typename Base::Pack, typename Base::Shared;
  using Input = segment::TwoInputs<T, W>;

  [[nodiscard]] OFFGRID_KERNEL_FN Input input() const {
    return {{this->params.grad}, {this->params.result}};
  }
  OFFGRID_KERNEL_FN void write(int64_t offset, const Shared& shared, const typename Input::Row& row,
                               int64_t /*position*/) const {
    const Pack g = Values::widen(row.first);
    const Pack y = Values::widen(row.second);
    const Pack zero = Values::splat(0);
    Values::store(
        this->params.out, offset,
        this->params.statistic == Statistic::kLogSoftmax
            ? W::select(shared.shift == zero, zero, g - W::exp_nonpositive(y) * shared.scale)
            : y * (g - shared.scale));
  }
};

template <class Engine>
void dispatch(const ExponentialParams& params, const Engine& engine) {
  kernel::visit_floating(params.dtype, [&](auto element) {
    using T = decltype(element);
    const bool is_logsumexp = params.statistic == Statistic::kLogSumExp;
    const bool is_forward = params.grad == nullptr;
    if (is_logsumexp && is_forward) {
      engine.template reduce<SumOfExponentials, T, StatisticParams>(params);
    } else if (is_logsumexp || is_forward) {
      reduce_then_map<SumOfExponentials, Exponentiate, T>(params, engine);
    } else {
      reduce_then_map<SoftmaxGradientSum, SoftmaxGradient, T>(params, engine);
    }
  });
}

}  // namespace offgrid::scatter
