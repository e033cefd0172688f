// The step between the matrix products of an interaction network's first layer and its activation.
#pragma once

#include <cstdint>

#include "core/kernel/dtype.h"
#include "core/kernel/for_each.h"
#include "graph/edge_tables.h"

namespace offgrid::graph {

using kernel::kPackLanes;

// out[e] = own[e] + sources[j] + targets[i]. An item is one pack of an edge.
template <class T>
struct AddEnds {
  EdgeEnds ends;
  int64_t width;
  const T* own;
  const T* sources;
  const T* targets;
  T* out;

  template <class W>
  OFFGRID_KERNEL_FN void apply(int64_t item) const {
    using A = kernel::Accumulator<T>;
    const int64_t edge = item * kPackLanes / width;
    const int64_t column = item * kPackLanes - edge * width;
    auto sum = W::template load<A>(own + item * kPackLanes);
    if (edge < *ends.used) {
      sum = sum + (W::template load<A>(sources + (ends.source(edge) * width + column)) +
                   W::template load<A>(targets + (ends.target(edge) * width + column)));
    }
    W::store(out + item * kPackLanes, sum);
  }
};

}  // namespace offgrid::graph
