// The ops that combine the two ends of each edge linearly: their dot product and their sum.
#include <ATen/ATen.h>

#include "offgrid/ops/messages.h"

#include "core/op.h"
#include "core/saved.h"
#include "graph/add_ends.h"
#include "graph/arguments.h"
#include "graph/by_name.h"
#include "graph/pack_launches.h"
#include "graph/primitives.h"
#include "segment/primitives.h"

namespace offgrid::graph {
namespace {

using at::Tensor;

constexpr std::string_view kEdgeDot = "edge_dot";
constexpr std::string_view kAddEnds = "add_edge_ends";

Tensor launch_add_ends(const Tensor& own, const Tensor& sources, const Tensor& targets,
                       const segment::PackedGrouping& packed) {
  core::check_floating(kAddEnds, "edge_attr", own);
  const Adjacency graph = Adjacency::unpack(kAddEnds, packed, own);
  const int64_t width = core::fixed_size(own, -1);
  check_whole_packs(kAddEnds, width);
  const auto operand = [&](std::string_view name, const Tensor& tensor, const SymInt& rows) {
    return pack_operand(kAddEnds, name, tensor, {rows, width}, own.scalar_type(), own);
  };
  const std::array in{operand("edge_attr", own, graph.edges()),
                      operand("x_src", sources, graph.sources()),
                      operand("x_dst", targets, graph.targets())};
  Tensor out = core::allocate(own.sym_sizes(), own.scalar_type(), own.device());
  if (core::has_values(out)) {
    kernel::visit_floating(core::kernel_dtype(own.scalar_type()), [&]<class T>(T) {
      core::Launch(kAddEnds, own.device())(kernel::ForEachPack<AddEnds<T>>{
          out.numel() / kPackLanes,
          {graph.ends(), width, input_as<T>(in[0]), input_as<T>(in[1]), input_as<T>(in[2]),
           core::output_as<T>(out)},
          kPackLanes});
    });
  }
  return out;
}

struct AddEndsFunction : core::Function<AddEndsFunction> {
  static Tensor forward(core::AutogradContext* context, const Tensor& own, const Tensor& sources,
                        const Tensor& targets, const segment::PackedGrouping& packed) {
    core::Saved<Adjacency>::put(context, Adjacency::unpack(kAddEnds, packed, own));
    return core::below<launch_add_ends>(own, sources, targets, packed);
  }

  static core::variable_list backward(core::AutogradContext* context,
                                      const core::variable_list& grads) {
    const Adjacency& graph = core::Saved<Adjacency>::get(context);
    const auto sum_by = [&](size_t input, const Incidence& side) {
      return context->needs_input_grad(input) ? segment::reduce(grads[0], side.by_offsets()).values
                                              : Tensor();
    };
    return {grads[0], sum_by(1, graph.by_source), sum_by(2, graph.by_target), {}};
  }
};

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<launch_add_ends, AddEndsFunction>(
      library, "_add_ends(Tensor own, Tensor sources, Tensor targets, Tensor?[] graph) -> Tensor");
  for_list_and_plan([&]<class Keys>(std::type_identity<Keys>, const Overload& overload) {
    core::define_composite(library, overload.schema(kEdgeDot, "Tensor x_src, Tensor x_dst", ""),
                           [](const Tensor& x_src, const Tensor& x_dst, Keys edges) {
                             return ops::edge_dot(x_src, x_dst, edges_of(kEdgeDot, edges, x_src));
                           });
    core::define_composite(
        library, overload.schema(kAddEnds, "Tensor edge_attr, Tensor x_src, Tensor x_dst", ""),
        [](const Tensor& edge_attr, const Tensor& x_src, const Tensor& x_dst, Keys edges) {
          return ops::add_edge_ends(edge_attr, x_src, x_dst, edges_of(kAddEnds, edges, x_src));
        });
  });
}

}  // namespace
}  // namespace offgrid::graph

namespace offgrid::ops {

using at::Tensor;

Tensor edge_dot(const Tensor& x_src, const Tensor& x_dst, const Edges& edges) {
  return graph::sddmm(graph::kEdgeDot, x_src, x_dst,
                      graph::plan_between_heads(graph::kEdgeDot, x_src, x_dst, edges).adjacency());
}

Tensor add_edge_ends(const Tensor& edge_attr, const Tensor& x_src, const Tensor& x_dst,
                     const Edges& edges) {
  constexpr std::string_view kOp = graph::kAddEnds;
  core::check_floating(kOp, "x_src", x_src);
  core::check_shape(kOp, "x_src", x_src, {-1, -1}, "[M, F]");
  core::check_shape(kOp, "x_dst", x_dst, {-1, x_src.sym_size(1)}, "[N, F]");
  core::check_like(kOp, "x_dst", x_dst, x_dst.sym_sizes(), "x_src", x_src);
  const GraphPlan plan = edges.plan(kOp, x_src.sym_size(0), x_dst.sym_size(0));
  core::check_like(kOp, "edge_attr", edge_attr, {plan.adjacency().edges(), x_src.sym_size(1)},
                   "x_src", x_src);
  using graph::padded_channels;
  return graph::first_channels(
      core::call<graph::launch_add_ends>(padded_channels(edge_attr), padded_channels(x_src),
                                         padded_channels(x_dst), plan.adjacency().pack()),
      core::fixed_size(x_src, 1));
}

}  // namespace offgrid::ops
