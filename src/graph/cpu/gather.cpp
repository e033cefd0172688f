#include <type_traits>

#include "graph/cpu/sum.h"
#include "graph/reducers.h"
#include "segment/cpu/engine.h"

namespace offgrid::graph {
namespace {

// Plain sums have loops of their own.
struct EdgeEngine : segment::cpu::Engine {
  template <template <class, class> class Reducer, class T>
  void reduce(const GatherParams& params) const {
    if constexpr (std::is_same_v<Reducer<T, Scalar>, WeightedSum<T, Scalar>>) {
      cpu::sum_edges(params, context);
    } else {
      Engine::reduce<Reducer, T>(params);
    }
  }
};

}  // namespace

void run(const GatherParams& params, const kernel::CpuContext& context) {
  dispatch(params, EdgeEngine{{context}});
}

}  // namespace offgrid::graph
