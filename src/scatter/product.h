// Products and quotients, forward and backward, for both engines.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "scatter/functors.h"

namespace offgrid::scatter {

template <class T, class W>
struct Product : SourceReader<T, W> {
  using Base = SourceReader<T, W>;
  using typename Base::A, typename Base::Values;
  using State = typename Base::Pack;
  static constexpr bool kVectorizes = !std::is_integral_v<T>;

  static OFFGRID_KERNEL_FN State identity() { return Values::splat(1); }
  static OFFGRID_KERNEL_FN void add(State& product, typename Base::Row row, uint32_t /*position*/) {
    product = product * Values::widen(row);
  }
  static OFFGRID_KERNEL_FN State merge(State earlier, State later) { return earlier * later; }

  OFFGRID_KERNEL_FN void finish(State product, const Group& group) const {
    const StatisticParams& p = this->params;
    const State start = p.start != nullptr ? Values::load(p.start, group.offset)
                                           : Values::splat(group.count == 0 ? p.fill.as<A>() : 1);
    Values::store(p.out, group.offset,
                  p.statistic == Statistic::kProduct ? start * product : start / product);
  }
};

// Truncating divisions in turn equal one division by the product, so the members may be multiplied
// first. A magnitude that overflows is larger than any dividend, and stays at the top.
template <class T, class W>
struct IntegerQuotient : SourceReader<T, W> {
  using Base = SourceReader<T, W>;
  using typename Base::Values;
  static constexpr bool kVectorizes = false;

  struct State {
    uint64_t magnitude;
    bool negative;
  };

  static OFFGRID_KERNEL_FN State identity() { return {1, false}; }
  static OFFGRID_KERNEL_FN void add(State& state, typename Base::Row row, uint32_t /*position*/) {
    state = merge(state, split(W::only(Values::widen(row))));
  }
  static OFFGRID_KERNEL_FN State merge(State earlier, State later) {
    const auto product = static_cast<__uint128_t>(earlier.magnitude) * later.magnitude;
    return {product > UINT64_MAX ? UINT64_MAX : static_cast<uint64_t>(product),
            earlier.negative != later.negative};
  }

  OFFGRID_KERNEL_FN void finish(State divisor, const Group& group) const {
    const StatisticParams& p = this->params;
    if (divisor.magnitude == 0) {
      p.faults.report({kernel::FaultKind::kZeroDivisor, group.id, 0, 0});
      return;
    }
    const uint64_t otherwise = group.count == 0 ? p.fill.as<uint64_t>() : 1;
    const State dividend =
        split(p.start != nullptr ? W::only(Values::load(p.start, group.offset)) : otherwise);
    const uint64_t quotient = dividend.magnitude / divisor.magnitude;
    Values::store(p.out, group.offset,
                  Values::splat(dividend.negative != divisor.negative ? 0 - quotient : quotient));
  }

 private:
  static OFFGRID_KERNEL_FN State split(uint64_t bits) {
    const bool negative = static_cast<int64_t>(bits) < 0;
    return {negative ? 0 - bits : bits, negative};
  }
};

// A product from which any one factor can be taken out again: it cannot overflow or underflow, and
// it counts zeros, infinities and NaNs (up to two) instead of multiplying by them.
template <class A>
struct Factors {
  int64_t exponent;
  A mantissa;
  // These widths leave no padding, which a kernel would read without any having written it.
  kernel::Bits<sizeof(A) / 4> zeros;
  kernel::Bits<sizeof(A) / 4> infinities;
  kernel::Bits<sizeof(A) / 2> nans;

  static OFFGRID_KERNEL_FN Factors of(A x) {
    if (x != 0 && std::isfinite(x)) {
      int power = 0;
      const A fraction = std::frexp(x, &power);
      return {power, fraction, 0, 0, 0};
    }
    return {0, std::copysign(A{1}, x), static_cast<uint8_t>(x == 0),
            static_cast<uint8_t>(std::isinf(x)), static_cast<uint8_t>(std::isnan(x))};
  }

  [[nodiscard]] OFFGRID_KERNEL_FN Factors times(const Factors& other) const {
    const auto tally = [](int a, int b) { return static_cast<uint8_t>(kernel::min(a + b, 2)); };
    const Factors joined = of(mantissa * other.mantissa);
    return {exponent + other.exponent + joined.exponent, joined.mantissa, tally(zeros, other.zeros),
            tally(infinities, other.infinities), tally(nans, other.nans)};
  }

  [[nodiscard]] OFFGRID_KERNEL_FN A without(const Factors& factor) const {
    constexpr int64_t kBeyondAnyFloat = 4096;
    const bool has_zero = zeros > factor.zeros;
    const bool has_infinity = infinities > factor.infinities;
    const A fraction = mantissa / factor.mantissa;
    if (nans > factor.nans || (has_zero && has_infinity)) {
      return kernel::kNotANumber<A>;
    }
    if (has_zero || has_infinity) {
      return fraction * (has_zero ? 0 : kernel::kInfinity<A>);
    }
    const auto power = kernel::clamp(exponent - factor.exponent, -kBeyondAnyFloat, kBeyondAnyFloat);
    return std::ldexp(fraction, static_cast<int>(power));
  }
};

// Leaves each group's Factors, the start among them, in params.scale.
template <class T, class W>
struct CollectFactors : SourceReader<T, W> {
  using Base = SourceReader<T, W>;
  using typename Base::Values;
  using State = Factors<typename Base::A>;
  static constexpr bool kVectorizes = false;

  static OFFGRID_KERNEL_FN State identity() { return {0, 1, 0, 0, 0}; }
  static OFFGRID_KERNEL_FN void add(State& state, typename Base::Row row, uint32_t /*position*/) {
    state = state.times(State::of(W::only(Values::widen(row))));
  }
  static OFFGRID_KERNEL_FN State merge(const State& earlier, const State& later) {
    return earlier.times(later);
  }
  OFFGRID_KERNEL_FN void finish(State state, const Group& group) const {
    const StatisticParams& p = this->params;
    if (p.start != nullptr) {
      state = state.times(State::of(W::only(Values::load(p.start, group.offset))));
    }
    static_cast<State*>(p.scale)[group.offset] = state;
  }
};

template <class T, class W>
struct ProductGradient : SourceMapper<T, W> {
  using Base = SourceMapper<T, W>;
  using typename Base::A, typename Base::Values;
  static constexpr bool kVectorizes = false;

  struct Shared {
    Factors<A> factors;
    A grad;
  };

  [[nodiscard]] OFFGRID_KERNEL_FN Shared share(int64_t /*group*/, int64_t offset) const {
    return {static_cast<const Factors<A>*>(this->params.scale)[offset],
            W::only(Values::load(this->params.grad, offset))};
  }
  OFFGRID_KERNEL_FN void write(int64_t offset, const Shared& shared, typename Base::Row row,
                               int64_t /*position*/) const {
    const A others = shared.factors.without(Factors<A>::of(W::only(Values::widen(row))));
    Values::store(this->params.out, offset, Values::splat(shared.grad * others));
  }
};

template <class T, class W>
struct QuotientGradient : SourceMapper<T, W> {
  using Base = SourceMapper<T, W>;
  using typename Base::Values;
  using Shared = typename Base::Pack;
  static constexpr bool kVectorizes = false;

  [[nodiscard]] OFFGRID_KERNEL_FN Shared share(int64_t /*group*/, int64_t offset) const {
    return Values::splat(-1) * Values::load(this->params.grad, offset) *
           Values::load(this->params.result, offset);
  }
  OFFGRID_KERNEL_FN void write(int64_t offset, Shared shared, typename Base::Row row,
                               int64_t /*position*/) const {
    Values::store(this->params.out, offset, shared / Values::widen(row));
  }
};

template <class Engine>
void dispatch(const ProductParams& given, const Engine& engine) {
  kernel::visit_arithmetic(given.dtype, [&](auto element) {
    using T = decltype(element);
    StatisticParams params = given;
    params.faults = engine.context.faults;
    const bool divides = params.statistic == Statistic::kQuotient;
    if constexpr (std::is_integral_v<T>) {
      divides ? engine.template reduce<IntegerQuotient, T>(params)
              : engine.template reduce<Product, T>(params);
    } else if (params.grad == nullptr) {
      engine.template reduce<Product, T>(params);
    } else if (divides) {
      engine.template map<QuotientGradient, T>(params);
    } else {
      params.scale = take_coefficients<Factors<kernel::Accumulator<T>>>(params, engine);
      engine.template reduce<CollectFactors, T>(params);
      engine.template map<ProductGradient, T>(params);
    }
  });
}

}  // namespace offgrid::scatter
