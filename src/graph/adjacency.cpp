#include "graph/adjacency.h"

#include "core/checks.h"
#include "core/faults.h"
#include "core/launch.h"

namespace offgrid::graph {

using at::Tensor;

namespace {

const uint32_t* unsigned_table(const Tensor& table) {
  return static_cast<const uint32_t*>(core::input_data(table));
}

}  // namespace

EdgeEnds Adjacency::ends() const {
  return {.sources = unsigned_table(by_source.edges.index),
          .targets = unsigned_table(by_target.edges.index),
          .source_count = core::fixed(sources()),
          .target_count = core::fixed(targets()),
          .used = by_target.edges.indptr.const_data_ptr<int64_t>() + core::fixed(targets())};
}

EdgeRows Adjacency::rows_by_target() const {
  return {.indptr = by_target.edges.indptr.const_data_ptr<int64_t>(),
          .order = unsigned_table(by_target.edges.order),
          .neighbours = unsigned_table(by_target.neighbours),
          .node_of = unsigned_table(by_target.edges.index),
          .nodes = core::fixed(targets()),
          .others = core::fixed(sources()),
          .edges = core::fixed(edges())};
}

segment::PackedGrouping Adjacency::pack() const {
  const segment::PackedGrouping packed;  // a handle
  packed.reserve(8);
  for (const Incidence* side : {&by_target, &by_source}) {
    for (const Tensor* table :
         {&side->edges.index, &side->edges.indptr, &side->edges.order, &side->neighbours}) {
      packed.push_back(core::if_defined(*table));
    }
  }
  return packed;
}

Adjacency Adjacency::unpack(std::string_view op, const segment::PackedGrouping& packed,
                            const Tensor& x) {
  TORCH_CHECK(packed.size() == 8, op, ": the graph must have 8 tables, but has ", packed.size());
  const auto table = [&](size_t i, at::ScalarType dtype, const SymInt& length) {
    Tensor tensor = core::dense(packed.get(i));
    core::check_shape(op, "a table of the graph", tensor, {length}, "1-D and fit the others");
    core::check_same_device(op, "the graph", tensor, "x", x);
    TORCH_CHECK(tensor.scalar_type() == dtype &&
                    (dtype == at::kInt || !core::known_equal(tensor.sym_numel(), 0)),
                op, ": table ", i, " of the graph is not that of a plan");
    core::keep_for_current_stream(tensor);
    return tensor;
  };
  const SymInt edges = packed.get(0).value_or(Tensor()).sym_numel();
  const auto side = [&](size_t first) {
    const Tensor indptr = table(first + 1, at::kLong, -1);
    return Incidence{
        .edges = {.op = core::lasting_name(op),
                  .rows = edges,
                  .groups = indptr.sym_numel() - 1,
                  .index = table(first, at::kInt, edges),
                  .indptr = indptr,
                  .order = packed.get(first + 2).has_value() ? table(first + 2, at::kInt, edges)
                                                             : Tensor()},
        .neighbours = table(first + 3, at::kInt, edges)};
  };
  Adjacency adjacency{side(0), side(4)};
  TORCH_CHECK(!core::known_above(edges, 0) ||
                  !core::known_equal(adjacency.sources().min(adjacency.targets()), 0),
              op, ": the graph has edges, but no nodes");
  return adjacency;
}

}  // namespace offgrid::graph
