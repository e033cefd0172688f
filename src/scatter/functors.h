// What the reducers and mappers of the statistics have in common. segment/segments.h describes
// both kinds.
#pragma once

#include <cstdint>

#include "scatter/kernels.h"

namespace offgrid::scatter {

using segment::Group;

// What a group's rows share in the second pass.
template <class Pack>
struct ShiftAndScale {
  Pack shift;
  Pack scale;
};

template <class T, class W>
struct SourceReader {
  using A = kernel::Wrapping<T>;
  using Values = segment::Elements<T, A, W>;
  using Coefficients = segment::Elements<A, A, W>;
  using Pack = typename Values::Pack;
  using Input = segment::OneInput<T, W>;
  using Row = typename Input::Row;
  using Shared = ShiftAndScale<Pack>;
  static constexpr bool kVectorizes = true;

  StatisticParams params;

  [[nodiscard]] OFFGRID_KERNEL_FN Input input() const { return {params.src}; }
  OFFGRID_KERNEL_FN void keep(const Shared& shared, const Group& group) const {
    Coefficients::store(params.shift, group.offset, shared.shift);
    Coefficients::store(params.scale, group.offset, shared.scale);
  }
};

template <class T, class W>
struct SourceMapper : segment::RowWriter<T, W, StatisticParams> {
  using A = kernel::Accumulator<T>;
  using Values = segment::Elements<T, A, W>;
  using Coefficients = segment::Elements<A, A, W>;
  using Pack = typename Values::Pack;
  using Input = segment::OneInput<T, W>;
  using Row = typename Input::Row;
  using Shared = ShiftAndScale<Pack>;

  [[nodiscard]] OFFGRID_KERNEL_FN Input input() const { return {this->params.src}; }
  [[nodiscard]] OFFGRID_KERNEL_FN Shared share(int64_t /*group*/, int64_t offset) const {
    return {Coefficients::load(this->params.shift, offset),
            Coefficients::load(this->params.scale, offset)};
  }
};

// Scratch for one C per result.
template <class C, class Engine>
void* take_coefficients(const StatisticParams& params, const Engine& engine) {
  const segment::Segments& segments = params.segments;
  return engine.context.scratch->template take<C>(segments.group_offset(segments.slices, 0));
}

// Reduces each group to a shift and a scale, then maps its rows with them.
template <template <class, class> class Reducer, template <class, class> class Mapper, class T,
          class Engine>
void reduce_then_map(StatisticParams params, const Engine& engine) {
  params.shift = take_coefficients<kernel::Accumulator<T>>(params, engine);
  params.scale = take_coefficients<kernel::Accumulator<T>>(params, engine);
  engine.template reduce_then_map<Reducer, Mapper, T>(params);
}

}  // namespace offgrid::scatter
