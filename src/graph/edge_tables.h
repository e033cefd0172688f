// A plan as the kernels see it that are written once for both devices.
#pragma once

#include <cstdint>

#include "core/kernel/config.h"

namespace offgrid::graph {

// The ends of edges in their own order. Callers by name can pass any tables, so both are clamped.
struct EdgeEnds {
  const uint32_t* sources;
  const uint32_t* targets;
  int64_t source_count;
  int64_t target_count;
  const int64_t* used;  // the edges from this one on are spare

  [[nodiscard]] OFFGRID_KERNEL_FN int64_t source(int64_t edge) const {
    return kernel::min<int64_t>(sources[edge], source_count - 1);
  }
  [[nodiscard]] OFFGRID_KERNEL_FN int64_t target(int64_t edge) const {
    return kernel::min<int64_t>(targets[edge], target_count - 1);
  }
};

// The edges grouped by one end: a row for each node. These tables are clamped too.
struct EdgeRows {
  const int64_t* indptr;
  const uint32_t* order;       // may be null
  const uint32_t* neighbours;  // the other end, by place
  const uint32_t* node_of;     // this end, by edge
  int64_t nodes;
  int64_t others;
  int64_t edges;

  [[nodiscard]] OFFGRID_KERNEL_FN int64_t start(int64_t node) const {
    return kernel::clamp<int64_t>(indptr[node], 0, edges);
  }
  [[nodiscard]] OFFGRID_KERNEL_FN int64_t edge(int64_t place) const {
    return order != nullptr ? kernel::min<int64_t>(order[place], edges - 1) : place;
  }
  [[nodiscard]] OFFGRID_KERNEL_FN int64_t neighbour(int64_t place) const {
    return kernel::min<int64_t>(neighbours[place], others - 1);
  }
  [[nodiscard]] OFFGRID_KERNEL_FN int64_t node(int64_t place) const {
    return kernel::min<int64_t>(node_of[edge(place)], nodes - 1);
  }
};

}  // namespace offgrid::graph
