// Sum, mean, min and max for both engines. segments.h describes what a reducer is.
#pragma once

#include <cstdint>
#include <type_traits>

#include "segment/kernels.h"

namespace offgrid::segment {

template <class T, class W>
struct Sum {
  using A = kernel::Wrapping<T>;
  using Values = Elements<T, A, W>;
  using Input = OneInput<T, W>;
  using State = typename Values::Pack;
  static constexpr bool kVectorizes = true;

  ReduceParams params;

  [[nodiscard]] OFFGRID_KERNEL_FN Input input() const { return {params.src}; }
  static OFFGRID_KERNEL_FN State identity() { return Values::splat(0); }
  static OFFGRID_KERNEL_FN void add(State& sum, typename Input::Row row, uint32_t /*position*/) {
    sum = sum + Values::widen(row);
  }
  static OFFGRID_KERNEL_FN State merge(State earlier, State later) { return earlier + later; }

  // Whether finish reads Group::count, which kernels that go by index must then keep.
  [[nodiscard]] bool needs_count() const {
    return params.reduce == Reduce::kMean || params.fill.template as<A>() != 0;
  }

  OFFGRID_KERNEL_FN void finish(State sum, const Group& group) const {
    if (params.start != nullptr) {
      sum = Values::load(params.start, group.offset) + sum;
    } else if (group.count == 0) {
      sum = Values::splat(params.fill.template as<A>());
    }
    if (params.reduce == Reduce::kMean) {
      sum = average(sum, group);
    }
    Values::store(params.out, group.offset, sum);
  }

 private:
  [[nodiscard]] OFFGRID_KERNEL_FN State average(State sum, const Group& group) const {
    const auto count = kernel::max<int64_t>(group.count, 1);
    if constexpr (std::is_integral_v<T>) {
      return W::each(sum, [count](A lane) {
        const auto total = static_cast<int64_t>(lane);
        return static_cast<A>(total / count - (total % count < 0 ? 1 : 0));
      });
    } else {
      if (group.offset == params.segments.group_offset(0, group.id)) {
        static_cast<A*>(params.divisor)[group.id] = static_cast<A>(count);
      }
      return sum / Values::splat(static_cast<A>(count));
    }
  }
};

// Min is max over mirrored values. NaN beats every number, and emptiness is a position of kNone,
// so infinities and a dtype's limits are ordinary values.
template <class T, class W, bool kLastTie>
struct Extreme {
  using A = kernel::Comparable<T>;
  using Values = Elements<T, A, W>;
  using Input = OneInput<T, W>;
  // As wide as a value, so that one SIMD mask selects both.
  using Position = kernel::Bits<sizeof(A)>;
  using Positions = Elements<int64_t, Position, W>;
  struct State {
    typename Values::Pack best;
    typename Positions::Pack position;
  };
  static constexpr bool kVectorizes = true;
  static constexpr Position kNone = 0xffffffffU;

  ReduceParams params;

  [[nodiscard]] OFFGRID_KERNEL_FN Input input() const { return {params.src}; }
  static OFFGRID_KERNEL_FN State identity() { return {Values::splat(0), Positions::splat(kNone)}; }
  [[nodiscard]] static bool needs_count() { return false; }

  // Its own inverse.
  [[nodiscard]] OFFGRID_KERNEL_FN typename Values::Pack mirror(typename Values::Pack value) const {
    if constexpr (std::is_integral_v<T>) {
      return value ^ Values::splat(params.reduce == Reduce::kMin ? -1 : 0);
    } else {
      return value * Values::splat(params.reduce == Reduce::kMin ? -1 : 1);
    }
  }

  OFFGRID_KERNEL_FN void add(State& state, typename Input::Row row, uint32_t position) const {
    state = joined(state, {mirror(Values::widen(row)), Positions::splat(position)});
  }

  // A merge with a `later` that is not empty.
  static OFFGRID_KERNEL_FN State joined(const State& earlier, const State& later) {
    return pick(W::either(is_empty(earlier), displaces(later, earlier)), later, earlier);
  }

  static OFFGRID_KERNEL_FN State merge(State earlier, State later) {
    const auto wins = W::both(!is_empty(later), displaces(later, earlier));
    return pick(W::either(is_empty(earlier), wins), later, earlier);
  }

  OFFGRID_KERNEL_FN void finish(State state, const Group& group) const {
    using Args = Elements<int64_t, int64_t, W>;
    const auto none = Positions::splat(kNone);
    State fallback{mirror(Values::splat(params.fill.template as<A>())), none};
    auto members_win = !is_empty(state);
    if (params.start != nullptr) {
      fallback.best = mirror(Values::load(params.start, group.offset));
      members_win = W::both(members_win, displaces(state, fallback));
    }
    const State winner = pick(members_win, state, fallback);
    const auto rows = Positions::splat(static_cast<Position>(params.segments.rows));
    Values::store(params.out, group.offset, mirror(winner.best));
    Args::store(params.arg, group.offset,
                W::template convert<int64_t>(W::select(members_win, winner.position, rows)));
  }

 private:
  static OFFGRID_KERNEL_FN auto is_empty(const State& state) {
    return state.position == Positions::splat(kNone);
  }

  static OFFGRID_KERNEL_FN auto displaces(const State& later, const State& earlier) {
    // NOLINTBEGIN(misc-redundant-expression): only NaN differs from itself
    if constexpr (kLastTie) {
      return W::either(earlier.best <= later.best, later.best != later.best);
    } else {
      return W::both(!(later.best <= earlier.best), earlier.best == earlier.best);
    }
    // NOLINTEND(misc-redundant-expression)
  }

  template <class Mask>
  static OFFGRID_KERNEL_FN State pick(Mask mask, const State& yes, const State& no) {
    return {W::select(mask, yes.best, no.best), W::select(mask, yes.position, no.position)};
  }
};

template <class T, class W>
using FirstExtreme = Extreme<T, W, false>;
template <class T, class W>
using LastExtreme = Extreme<T, W, true>;

}  // namespace offgrid::segment
