// By name, an op on a graph has two overloads. One takes an edge list, and one the tables of a
// plan.
#pragma once

#include <string>
#include <string_view>
#include <type_traits>

#include "offgrid/ops/graph.h"

#include "core/checks.h"
#include "graph/adjacency.h"

namespace offgrid::graph {

inline ops::Edges edges_of(std::string_view /*op*/, const at::Tensor& edge_index,
                           const at::Tensor& /*x*/) {
  return edge_index;
}

inline ops::Edges edges_of(std::string_view op, at::TensorList plan, const at::Tensor& x) {
  core::check_strided(op, "x", x);
  const segment::PackedGrouping packed;  // a handle
  for (const at::Tensor& table : plan) {
    packed.push_back(table);
  }
  return ops::GraphPlan(Adjacency::unpack(op, packed, x));
}

struct Overload {
  std::string_view name;
  std::string_view edges;

  // The edges stand between the parameters `before` and `after`.
  [[nodiscard]] std::string schema(std::string_view op, std::string_view before,
                                   std::string_view after,
                                   std::string_view result = "Tensor") const {
    return c10::str(op, name, "(", before, ", ", edges, after.empty() ? "" : ", ", after, ") -> ",
                    result);
  }
};

// Calls define(std::type_identity<Keys>{}, overload), where Keys is the C++ type of the edges.
template <class Define>
void for_list_and_plan(const Define& define) {
  define(std::type_identity<const at::Tensor&>{}, Overload{"", "Tensor edge_index"});
  define(std::type_identity<at::TensorList>{}, Overload{".plan", "Tensor[] plan"});
}

}  // namespace offgrid::graph
