// A graph plan as the primitives take it.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "graph/edge_tables.h"
#include "segment/grouping.h"

namespace offgrid::graph {

// The edges grouped by one of their ends.
struct Incidence {
  segment::Grouping edges;  // its int32 index holds that end of each edge
  at::Tensor neighbours;    // int32: the other end, in sorted order

  // Without the index, which would put spare edges into group 0.
  [[nodiscard]] segment::Grouping by_offsets() const {
    segment::Grouping groups = edges;
    groups.index.reset();
    return groups;
  }
};

struct Adjacency {
  Incidence by_target;
  Incidence by_source;
  // Of a neighbour list with a capacity. Its last edges are spare: they lie past the end of both
  // indptrs, and count as this long.
  std::optional<double> spare_length;

  [[nodiscard]] const SymInt& edges() const { return by_target.edges.rows; }
  [[nodiscard]] const SymInt& sources() const { return by_source.edges.groups; }
  [[nodiscard]] const SymInt& targets() const { return by_target.edges.groups; }
  [[nodiscard]] Adjacency reversed() const { return {by_source, by_target, spare_length}; }

  // Both point into this object, whose tensors must have values.
  [[nodiscard]] EdgeEnds ends() const;
  [[nodiscard]] EdgeRows rows_by_target() const;

  // Each incidence's (index, indptr, order, neighbours), as one `Tensor?[]` argument.
  [[nodiscard]] segment::PackedGrouping pack() const;

  // Checks that the tables fit each other, and are on the device of `x`.
  static Adjacency unpack(std::string_view op, const segment::PackedGrouping& packed,
                          const at::Tensor& x);
};

}  // namespace offgrid::graph
