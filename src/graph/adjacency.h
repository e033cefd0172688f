// A graph plan as the primitives take it.
#pragma once

#include <cstdint>
#include <string_view>

#include "segment/grouping.h"

namespace offgrid::graph {

// The edges grouped by one of their ends.
struct Incidence {
  segment::Grouping edges;  // its int32 index holds that end of each edge
  at::Tensor neighbours;    // int32: the other end, in sorted order
};

struct Adjacency {
  Incidence by_target;
  Incidence by_source;

  [[nodiscard]] const SymInt& edges() const { return by_target.edges.rows; }
  [[nodiscard]] const SymInt& sources() const { return by_source.edges.groups; }
  [[nodiscard]] const SymInt& targets() const { return by_target.edges.groups; }
  [[nodiscard]] Adjacency reversed() const { return {by_source, by_target}; }

  // Each incidence's (index, indptr, order, neighbours), as one `Tensor?[]` argument.
  [[nodiscard]] segment::PackedGrouping pack() const;

  // Checks that the tables fit each other, and are on the device of `x`.
  static Adjacency unpack(std::string_view op, const segment::PackedGrouping& packed,
                          const at::Tensor& x);
};

}  // namespace offgrid::graph
