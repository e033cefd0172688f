// The standard deviation, forward and backward, for both engines.
#pragma once

#include <cmath>
#include <cstdint>

#include "scatter/functors.h"

namespace offgrid::scatter {

template <class Pack>
struct Pivoted {
  Pack pivot;
  ShiftAndScale<Pack> moments;
};

// Welford's running mean and sum of squared deviations. The mean is kept relative to the first
// member, so that members far from zero lose nothing to its rounding.
template <class T, class W>
struct Moments : SourceReader<T, W> {
  using Base = SourceReader<T, W>;
  using typename Base::A, typename Base::Values, typename Base::Coefficients, typename Base::Pack;

  struct State {
    Pack pivot;
    Pack mean;
    Pack squares;
    A count;
  };

  static OFFGRID_KERNEL_FN State identity() {
    return {Values::splat(0), Values::splat(0), Values::splat(0), 0};
  }
  static OFFGRID_KERNEL_FN void add(State& state, typename Base::Row row, uint32_t /*position*/) {
    if (state.count == 0) {
      state.pivot = Values::widen(row);
    }
    const Pack x = Values::widen(row) - state.pivot;
    const Pack step = x - state.mean;
    state.count += 1;
    state.mean = state.mean + W::quick_divide(step, Values::splat(state.count));
    state.squares = state.squares + step * (x - state.mean);
  }
  static OFFGRID_KERNEL_FN State merge(const State& earlier, const State& later) {
    if (earlier.count == 0 || later.count == 0) {
      return earlier.count == 0 ? later : earlier;
    }
    const A count = earlier.count + later.count;
    const Pack gap = (later.pivot - earlier.pivot) + (later.mean - earlier.mean);
    const Pack step = gap * Values::splat(later.count / count);
    return {earlier.pivot, earlier.mean + step,
            earlier.squares + later.squares + gap * Values::splat(earlier.count) * step, count};
  }

  OFFGRID_KERNEL_FN void finish(const State& state, const Group& group) const {
    const StatisticParams& p = this->params;
    if (p.grad == nullptr) {
      Values::store(p.out, group.offset, deviation(state, group));
      return;
    }
    Coefficients::store(p.pivot, group.offset, state.pivot);
    this->keep(conclude(state, group).moments, group);
  }

  [[nodiscard]] OFFGRID_KERNEL_FN Pivoted<Pack> conclude(const State& state,
                                                         const Group& group) const {
    const Pack zero = Values::splat(0);
    const Pack spread = deviation(state, group);
    const Pack scale = Values::load(this->params.grad, group.offset) / (divisor(group) * spread);
    return {state.pivot, {state.mean, W::select(spread == zero, zero, scale)}};
  }

 private:
  [[nodiscard]] OFFGRID_KERNEL_FN Pack divisor(const Group& group) const {
    const int64_t freedom = group.count - (this->params.statistic == Statistic::kStd ? 1 : 0);
    return Values::splat(static_cast<A>(kernel::max<int64_t>(freedom, 1)));
  }
  [[nodiscard]] OFFGRID_KERNEL_FN Pack deviation(const State& state, const Group& group) const {
    return W::each(state.squares / divisor(group), [](A lane) { return std::sqrt(lane); });
  }
};

template <class T, class W>
struct DeviationGradient : SourceMapper<T, W> {
  using Base = SourceMapper<T, W>;
  using typename Base::Values;
  using Shared = Pivoted<typename Base::Pack>;

  [[nodiscard]] OFFGRID_KERNEL_FN Shared share(int64_t group, int64_t offset) const {
    return {Base::Coefficients::load(this->params.pivot, offset), Base::share(group, offset)};
  }
  OFFGRID_KERNEL_FN void write(int64_t offset, const Shared& shared, typename Base::Row row,
                               int64_t /*position*/) const {
    const auto centred = (Values::widen(row) - shared.pivot) - shared.moments.shift;
    Values::store(this->params.out, offset, centred * shared.moments.scale);
  }
};

template <class Engine>
void dispatch(const DeviationParams& params, const Engine& engine) {
  kernel::visit_floating(params.dtype, [&](auto element) {
    using T = decltype(element);
    if (params.grad == nullptr) {
      engine.template reduce<Moments, T, StatisticParams>(params);
    } else {
      StatisticParams pivoted = params;
      pivoted.pivot = take_coefficients<kernel::Accumulator<T>>(params, engine);
      reduce_then_map<Moments, DeviationGradient, T>(pivoted, engine);
    }
  });
}

}  // namespace offgrid::scatter
