#include "scatter/exponential.h"

#include <type_traits>

#include "scatter/cpu/narrow_rows.h"
#include "segment/cpu/engine.h"

namespace offgrid::scatter {
namespace {

// The engine, extended to rows that fill no vector.
struct ExponentialEngine : segment::cpu::Engine {
  template <template <class, class> class Reducer, class T, class Params>
  void reduce(const Params& params) const {
    using Single = kernel::cpu::Avx2<1>;
    if constexpr (std::is_same_v<Reducer<T, Single>, SumOfExponentials<T, Single>>) {
      if (is_narrow(params.segments)) {
        reduce_with<Single, cpu::ExponentialRows<T, Single>>(Reducer<T, Single>{{params}});
        return;
      }
    }
    Engine::reduce<Reducer, T>(params);
  }

  template <template <class, class> class Reducer, template <class, class> class Mapper, class T>
  void reduce_then_map(const StatisticParams& params) const {
    reduce<Reducer, T>(params);
    const segment::Segments& segments = params.segments;
    if (is_narrow(segments) && segments.index && segments.rows >= cpu::Wide<T>::kLanes) {
      cpu::map_as_long_rows<kMaxColumns, Mapper, T>(params, context.faults);
    } else {
      map<Mapper, T>(params);
    }
  }

 private:
  static constexpr int kMaxColumns = 3;

  static bool is_narrow(const segment::Segments& segments) {
    return segments.width <= kMaxColumns && kernel::cpu::use_avx2();
  }
};

}  // namespace

void run(const ExponentialParams& params, const kernel::CpuContext& context) {
  dispatch(params, ExponentialEngine{{context}});
}

}  // namespace offgrid::scatter
