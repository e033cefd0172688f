// Picks the functor and element type for a parameter struct. Engine is cpu::Engine or cuda::Engine.
#pragma once

#include "segment/mappers.h"
#include "segment/reducers.h"

namespace offgrid::segment {

template <class Engine>
void dispatch_sum(const ReduceParams& params, const Engine& engine) {
  kernel::visit_arithmetic(
      params.dtype, [&](auto element) { engine.template reduce<Sum, decltype(element)>(params); });
}

template <class Engine>
void dispatch_extreme(const ReduceParams& params, const Engine& engine) {
  kernel::visit_arithmetic(params.dtype, [&](auto element) {
    if (params.last_tie) {
      engine.template reduce<LastExtreme, decltype(element)>(params);
    } else {
      engine.template reduce<FirstExtreme, decltype(element)>(params);
    }
  });
}

template <class Engine>
void dispatch(const GatherParams& params, const Engine& engine) {
  if (params.divisor != nullptr) {
    kernel::visit_floating(params.dtype, [&](auto element) {
      engine.template map<RepeatDivided, decltype(element)>(params);
    });
    return;
  }
  kernel::visit_bits(params.element_bytes, [&](auto element) {
    if (params.arg != nullptr) {
      engine.template map<RepeatAtArg, decltype(element)>(params);
    } else {
      engine.template map<Repeat, decltype(element)>(params);
    }
  });
}

template <class Engine>
void dispatch(const ExpandParams& params, const Engine& engine) {
  kernel::visit_bits(params.element_bytes, [&](auto element) {
    using T = decltype(element);
    if (params.ranks) {
      engine.template map_column<ExpandRanks, T>(params);
    } else if (params.values) {
      engine.template map_column<ExpandValues, T>(params);
    } else {
      engine.template map_column<ExpandNumbers, T>(params);
    }
  });
}

}  // namespace offgrid::segment
