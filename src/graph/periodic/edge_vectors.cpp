// Edge vectors, their lengths, and the volumes of cells. Their backward passes are made of
// differentiable ops.
#include <ATen/ATen.h>

#include "offgrid/ops/neighbor_list.h"

#include "core/op.h"
#include "core/saved.h"
#include "graph/adjacency.h"
#include "graph/by_name.h"
#include "graph/periodic/atoms.h"
#include "graph/periodic/vector_kernels.h"
#include "segment/primitives.h"

namespace offgrid::graph {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;

constexpr std::string_view kEdgeVectors = "edge_vectors";
constexpr std::string_view kEdgeLengths = "edge_lengths";
constexpr std::string_view kCellVolumes = "cell_volumes";

// Runs make(T{}) for each row of `out`, whose dtype is T.
template <class Make>
void for_each_row(std::string_view op, const Tensor& out, const Make& make) {
  // NOLINTNEXTLINE(misc-const-correctness): it misses the calls in a template.
  core::Launch launch(op, out.device());
  if (out.scalar_type() == at::kDouble) {
    launch(kernel::ForEach<decltype(make(double{}))>{out.size(0), make(double{}), 8});
  } else {
    launch(kernel::ForEach<decltype(make(float{}))>{out.size(0), make(float{}), 8});
  }
}

Tensor launch_edge_vectors(const Tensor& pos, const std::optional<Tensor>& cell,
                           const std::optional<Tensor>& shifts, const std::optional<Tensor>& batch,
                           const segment::PackedGrouping& packed, double spare_length) {
  const Tensor cells = core::dense(cell);
  const Tensor steps = core::dense(shifts);
  const Tensor members = core::dense(batch);
  check_atoms(kEdgeVectors, pos, cells, members);
  const Adjacency graph = Adjacency::unpack(kEdgeVectors, packed, pos);
  core::check_shape(kEdgeVectors, "pos", pos, {graph.sources(), 3}, "[N, 3]");
  core::check_shape(kEdgeVectors, "pos", pos, {graph.targets(), 3}, "[N, 3]");
  TORCH_CHECK(cells.defined() == steps.defined(), kEdgeVectors,
              ": give both shifts and cell, or neither");
  if (steps.defined()) {
    core::check_index(kEdgeVectors, "shifts", steps);
    core::check_shape(kEdgeVectors, "shifts", steps, {graph.edges(), 3}, "[E, 3]");
    core::check_same_device(kEdgeVectors, "shifts", steps, "pos", pos);
  }
  Tensor vectors = core::allocate({graph.edges(), 3}, pos.scalar_type(), pos.device());
  if (core::has_values(vectors)) {
    TORCH_CHECK(!cells.defined() || cells.size(0) > 0, kEdgeVectors,
                ": there are edges, but no cells");
    const Tensor positions = pos.contiguous();
    for_each_row(kEdgeVectors, vectors, [&]<class T>(T) {
      return EdgeVector<T>{graph.ends(),
                           vec3_array(positions),
                           vec3_array(cells),
                           core::index_view(steps),
                           core::index_view(members),
                           cells.defined() ? cells.size(0) : 0,
                           spare_length,
                           core::output_as<spatial::Xyz<T>>(vectors)};
    });
  }
  return vectors;
}

struct EdgeVectors : core::Function<EdgeVectors> {
  static Tensor forward(AutogradContext* context, const Tensor& pos,
                        const std::optional<Tensor>& cell, const std::optional<Tensor>& shifts,
                        const std::optional<Tensor>& batch, const segment::PackedGrouping& packed,
                        double spare_length) {
    Tensor vectors =
        core::below<launch_edge_vectors>(pos, cell, shifts, batch, packed, spare_length);
    core::Saved<Adjacency>::put(context, Adjacency::unpack(kEdgeVectors, packed, pos));
    context->save_for_backward({shifts.value_or(Tensor()), batch.value_or(Tensor())});
    context->saved_data["systems"] = cell.has_value() && cell->defined() ? cell->sym_size(0) : 0;
    return vectors;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Adjacency& graph = core::Saved<Adjacency>::get(context);
    const variable_list saved = context->get_saved_variables();
    const auto sum = [](const Tensor& rows, const Incidence& side) {
      return segment::reduce(rows, side.by_offsets()).values;
    };
    Tensor of_pos;
    if (context->needs_input_grad(0)) {
      of_pos = sum(grads[0], graph.by_source) - sum(grads[0], graph.by_target);
    }
    Tensor of_cell;
    if (const Tensor& shifts = saved[0]; shifts.defined() && context->needs_input_grad(1)) {
      const Tensor by_atom = sum(
          shifts.to(grads[0].scalar_type()).unsqueeze(2) * grads[0].unsqueeze(1), graph.by_target);
      of_cell = saved[1].defined()
                    ? segment::reduce(by_atom, {.op = kEdgeVectors,
                                                .rows = graph.targets(),
                                                .groups = context->saved_data["systems"].toSymInt(),
                                                .index = saved[1]})
                          .values
                    : by_atom.sum(0, /*keepdim=*/true);
    }
    return core::leading_gradients(launch_edge_vectors, {of_pos, of_cell});
  }
};

Tensor launch_edge_lengths(const Tensor& vectors, const segment::PackedGrouping& packed) {
  const Adjacency graph = Adjacency::unpack(kEdgeLengths, packed, vectors);
  check_geometry(kEdgeLengths, "vectors", vectors, {graph.edges(), 3}, "[E, 3]");
  Tensor lengths = core::allocate({graph.edges()}, vectors.scalar_type(), vectors.device());
  if (core::has_values(lengths)) {
    const Tensor dense = vectors.contiguous();
    for_each_row(kEdgeLengths, lengths, [&]<class T>(T) {
      return EdgeLength<T>{graph.ends(), vec3_array(dense), core::output_as<T>(lengths)};
    });
  }
  return lengths;
}

struct EdgeLengths : core::Function<EdgeLengths> {
  static Tensor forward(AutogradContext* context, const Tensor& vectors,
                        const segment::PackedGrouping& packed) {
    Tensor lengths = core::below<launch_edge_lengths>(vectors, packed);
    context->save_for_backward({vectors, lengths});
    return lengths;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    return {(grads[0] / saved[1]).unsqueeze(1) * saved[0], {}};
  }
};

Tensor launch_cell_volumes(const Tensor& cell) {
  check_geometry(kCellVolumes, "cell", cell, {-1, 3, 3}, "[B, 3, 3]");
  Tensor volumes = core::allocate({cell.sym_size(0)}, cell.scalar_type(), cell.device());
  if (core::has_values(volumes)) {
    const Tensor dense = cell.contiguous();
    for_each_row(kCellVolumes, volumes, [&]<class T>(T) {
      return CellVolume<T>{vec3_array(dense), core::output_as<T>(volumes)};
    });
  }
  return volumes;
}

struct CellVolumes : core::Function<CellVolumes> {
  static Tensor forward(AutogradContext* context, const Tensor& cell) {
    context->save_for_backward({cell});
    return core::below<launch_cell_volumes>(cell);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Tensor cell = context->get_saved_variables()[0];
    if (cell.is_meta()) {
      return {cell};  // libtorch's C++ has no Meta kernels for what follows
    }
    const Tensor cofactors = at::linalg_cross(cell.roll(-1, 1), cell.roll(-2, 1), 2);
    const Tensor signs = (cofactors * cell).detach().sum({1, 2}).sign();
    return {cofactors * (grads[0] * signs).view({-1, 1, 1})};
  }
};

Tensor lengths_of(const Tensor& vectors, const ops::Edges& edges, const SymInt& nodes) {
  core::check_strided(kEdgeLengths, "vectors", vectors);
  return core::call<launch_edge_lengths>(vectors,
                                         edges.plan(kEdgeLengths, nodes, nodes).adjacency().pack());
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<launch_edge_vectors, EdgeVectors>(
      library,
      "_edge_vectors(Tensor pos, Tensor? cell, Tensor? shifts, Tensor? batch, Tensor?[] graph, "
      "float spare_length) -> Tensor");
  core::define<launch_edge_lengths, EdgeLengths>(
      library, "_edge_lengths(Tensor vectors, Tensor?[] graph) -> Tensor");
  core::define<launch_cell_volumes, CellVolumes>(library, "_cell_volumes(Tensor cell) -> Tensor");
  core::define_composite(library, "cell_volumes(Tensor cell) -> Tensor", ops::cell_volumes);
  for_list_and_plan([&]<class Keys>(std::type_identity<Keys>, const Overload& overload) {
    core::define_composite(
        library,
        overload.schema(kEdgeVectors, "Tensor pos",
                        "Tensor? shifts=None, Tensor? cell=None, Tensor? batch=None"),
        [](const Tensor& pos, Keys edges, const std::optional<Tensor>& shifts,
           const std::optional<Tensor>& cell, const std::optional<Tensor>& batch) {
          return ops::edge_vectors(pos, edges_of(kEdgeVectors, edges, pos), shifts, cell, batch);
        });
    core::define_composite(
        library, overload.schema(kEdgeLengths, "Tensor vectors", "SymInt num_nodes"),
        [](const Tensor& vectors, Keys edges, SymInt nodes) {
          return lengths_of(vectors, edges_of(kEdgeLengths, edges, vectors), nodes);
        });
  });
}

}  // namespace
}  // namespace offgrid::graph

namespace offgrid::ops {

using at::Tensor;

Tensor edge_vectors(const Tensor& pos, const Edges& edges, const std::optional<Tensor>& shifts,
                    const std::optional<Tensor>& cell, const std::optional<Tensor>& batch) {
  graph::check_geometry(graph::kEdgeVectors, "pos", pos, {-1, 3}, "[N, 3]");
  const GraphPlan plan = edges.plan(graph::kEdgeVectors, pos.sym_size(0), pos.sym_size(0));
  const auto given = [](const std::optional<Tensor>& tensor) {
    return core::if_defined(tensor.value_or(Tensor()));
  };
  return core::call<graph::launch_edge_vectors>(pos, given(cell), given(shifts), given(batch),
                                                plan.adjacency().pack(),
                                                plan.adjacency().spare_length.value_or(1));
}

Tensor edge_lengths(const Tensor& vectors, const Edges& edges, int64_t num_nodes) {
  return graph::lengths_of(vectors, edges, num_nodes);
}

Tensor cell_volumes(const Tensor& cell) {
  core::check_strided(graph::kCellVolumes, "cell", cell);
  return core::call<graph::launch_cell_volumes>(cell);
}

}  // namespace offgrid::ops
