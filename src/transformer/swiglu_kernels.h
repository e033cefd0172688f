// The gated activation, silu(gate) up. An item is one vector.
#pragma once

#include "transformer/kernels.h"

namespace offgrid::transformer {

// Without overflow.
template <class W, class A, class Pack>
OFFGRID_KERNEL_FN Pack sigmoid(Pack x) {
  const Pack zero = W::template splat<A>(0);
  const Pack one = W::template splat<A>(1);
  const Pack small = W::exp_nonpositive(W::select(x > zero, zero - x, x));
  return W::quick_divide(W::select(x > zero, one, small), one + small);
}

struct Swiglu {
  static constexpr bool kReducesRows = false;

  const void* gate;
  const void* up;
  void* product;

  template <class T, class W, class Team>
  OFFGRID_KERNEL_FN void apply(int64_t item, const FaultSink& /*faults*/) const {
    using A = kernel::Accumulator<T>;
    const int64_t i = item * W::kLanes;
    const auto g = W::template load<A>(static_cast<const T*>(gate) + i);
    const auto u = W::template load<A>(static_cast<const T*>(up) + i);
    W::store(static_cast<T*>(product) + i, g * sigmoid<W, A>(g) * u);
  }
};

struct SwigluGradient {
  static constexpr bool kReducesRows = false;

  Swiglu forward;  // its product may be null
  const void* dproduct;
  void* dgate;
  void* dup;

  template <class T, class W, class Team>
  OFFGRID_KERNEL_FN void apply(int64_t item, const FaultSink& /*faults*/) const {
    using A = kernel::Accumulator<T>;
    const int64_t i = item * W::kLanes;
    const auto g = W::template load<A>(static_cast<const T*>(forward.gate) + i);
    const auto u = W::template load<A>(static_cast<const T*>(forward.up) + i);
    const auto d = W::template load<A>(static_cast<const T*>(dproduct) + i);
    const auto s = sigmoid<W, A>(g);
    const auto silu = g * s;
    W::store(static_cast<T*>(dgate) + i, d * u * (s + silu * (W::template splat<A>(1) - s)));
    W::store(static_cast<T*>(dup) + i, d * silu);
    if (forward.product != nullptr) {
      W::store(static_cast<T*>(forward.product) + i, silu * u);
    }
  }
};

}  // namespace offgrid::transformer
