#include "graph/launches.h"

#include <vector>

#include "core/checks.h"
#include "core/precision.h"
#include "graph/adjacency.h"
#include "graph/kernels.h"

namespace offgrid::graph {
namespace {

using at::Tensor;

// One kernel's operands. It keeps the dense copies that the kernel's pointers lead to.
class Operands {
 public:
  Operands(std::string_view op, const Tensor& x, const PackedGraph& packed)
      : graph(Adjacency::unpack(op, packed, x)), op_(op), launch_(op, x.device()) {
    core::check_floating(op, "x", x);
    core::check_shape(op, "x", x, {graph.sources(), -1, -1}, "[M, H, C]");
    x_ = core::dense(x);
    wide_.push_back(x_);
  }

  [[nodiscard]] at::ScalarType sum_dtype() const { return core::sum_dtype(x_.scalar_type()); }
  [[nodiscard]] at::ScalarType number_dtype() const {
    return sum_dtype() == at::kDouble ? at::kLong : at::kInt;
  }

  // [rows, H], or null.
  const void* per_head(std::string_view name, const OptionalTensor& tensor, const SymInt& rows) {
    return read(name, tensor, {rows, x_.sym_size(1)}, sum_dtype(), narrow_);
  }
  // [rows, H, C], or null.
  const void* per_channel(std::string_view name, const OptionalTensor& tensor, const SymInt& rows,
                          at::ScalarType dtype) {
    return read(name, tensor, {rows, x_.sym_size(1), x_.sym_size(2)}, dtype, wide_);
  }
  Scores scores(const Tensor& source, const Tensor& target, const OptionalTensor& edge,
                double negative_slope) {
    return {.source = per_head("source_score", source, graph.sources()),
            .target = per_head("target_score", target, graph.targets()),
            .edge = per_head("edge_score", edge, graph.edges()),
            .negative_slope = negative_slope};
  }

  [[nodiscard]] Tensor new_per_head(const SymInt& rows) const {
    return core::allocate({rows, x_.sym_size(1)}, sum_dtype(), x_.device());
  }
  [[nodiscard]] Tensor new_per_target(at::ScalarType dtype) const {
    return core::allocate({graph.targets(), x_.sym_size(1), x_.sym_size(2)}, dtype, x_.device());
  }

  // Both complete `params` and run it.
  Tensor gather(GatherParams params) {
    Tensor out = new_per_target(x_.scalar_type());
    if (!core::has_values(out)) {
      return out;
    }
    params.segments = graph.by_target.edges.segments(x_, wide_);
    // A pack of columns must lie within one head.
    params.segments.widest_pack = x_.size(1) > 1 ? x_.size(2) & -x_.size(2) : x_.size(2);
    params.dtype = core::kernel_dtype(x_.scalar_type());
    params.neighbours = table(graph.by_target.neighbours);
    params.nodes = core::fixed(graph.sources());
    params.heads = x_.size(1);
    params.x = core::input_data(x_);
    params.out = core::output_data(out);
    launch_(params);
    return out;
  }

  Tensor dots(SddmmParams params) {
    Tensor dots = new_per_head(graph.edges());
    if (dots.is_meta()) {
      return dots;
    }
    params.dtype = core::kernel_dtype(x_.scalar_type());
    params.edges = core::fixed(graph.edges());
    params.heads = x_.size(1);
    params.channels = x_.size(2);
    params.source_count = core::fixed(graph.sources());
    params.target_count = core::fixed(graph.targets());
    params.aligned = core::vector_aligned(wide_);
    params.order = table(graph.by_target.edges.order);
    params.neighbours = table(graph.by_target.neighbours);
    params.target_of = table(graph.by_target.edges.index);
    params.used = graph.ends().used;
    params.sources = core::input_data(x_);
    params.dots = core::output_data(dots);
    launch_(params);
    return dots;
  }

  Adjacency graph;

 private:
  static const uint32_t* table(const Tensor& tensor) {
    return static_cast<const uint32_t*>(core::input_data(tensor));
  }

  const void* read(std::string_view name, const OptionalTensor& tensor, core::SizesRef sizes,
                   at::ScalarType dtype, std::vector<Tensor>& kept) const {
    if (!tensor.has_value() || !tensor->defined()) {
      return nullptr;
    }
    core::check_shape(op_, name, *tensor, sizes, "that of the graph and x");
    core::check_same_device(op_, name, *tensor, "x", x_);
    TORCH_CHECK(tensor->scalar_type() == dtype, op_, ": ", name, " must be ", dtype, ", but is ",
                tensor->scalar_type());
    return core::input_data(kept.emplace_back(core::dense(tensor)));
  }

  std::string_view op_;
  core::Launch launch_;
  Tensor x_;
  std::vector<Tensor> wide_;  // those that are read 16 bytes at a time
  std::vector<Tensor> narrow_;
};

}  // namespace

Tensor launch_sum(const Tensor& x, const OptionalTensor& weight, const PackedGraph& graph,
                  bool is_mean, const OptionalTensor& owners, std::string_view op) {
  Operands operands(op, x, graph);
  return operands.gather(
      {.reduce = is_mean ? segment::Reduce::kMean : segment::Reduce::kSum,
       .weight = operands.per_head("weight", weight, operands.graph.edges()),
       .owners = operands.per_channel("owners", owners, x.sym_size(0), operands.number_dtype())});
}

std::tuple<Tensor, Tensor> launch_extreme(const Tensor& x, const OptionalTensor& weight,
                                          const PackedGraph& graph, bool is_min,
                                          std::string_view op) {
  Operands operands(op, x, graph);
  const Tensor winners = operands.new_per_target(operands.number_dtype());
  return {operands.gather({.reduce = is_min ? segment::Reduce::kMin : segment::Reduce::kMax,
                           .weight = operands.per_head("weight", weight, operands.graph.edges()),
                           .winners = core::output_data(winners)}),
          winners};
}

Tensor launch_sddmm(const Tensor& sources, const Tensor& targets, const PackedGraph& graph,
                    const OptionalTensor& owners, std::string_view op) {
  Operands operands(op, sources, graph);
  core::check_strided(op, "targets", targets);
  const SymInt& rows = operands.graph.targets();
  return operands.dots(
      {.targets = operands.per_channel("targets", targets, rows, sources.scalar_type()),
       .owners = operands.per_channel("owners", owners, rows, operands.number_dtype())});
}

std::tuple<Tensor, Tensor> launch_attention(const Tensor& x, const Tensor& source_score,
                                            const Tensor& target_score,
                                            const OptionalTensor& edge_score,
                                            const OptionalTensor& factor, const PackedGraph& graph,
                                            double negative_slope, std::string_view op) {
  Operands operands(op, x, graph);
  const Tensor lse = operands.new_per_head(operands.graph.targets());
  if (!x.is_meta() && x.size(2) == 0) {
    lse.fill_(kernel::kInfinity<double>);  // no weight then has any effect
  }
  return {operands.gather(
              {.weight = operands.per_head("factor", factor, operands.graph.edges()),
               .scores = operands.scores(source_score, target_score, edge_score, negative_slope),
               .lse = core::output_data(lse)}),
          lse};
}

std::tuple<Tensor, Tensor> launch_attention_backward(const Tensor& x, const Tensor& source_score,
                                                     const Tensor& target_score,
                                                     const OptionalTensor& edge_score,
                                                     const OptionalTensor& factor,
                                                     const Tensor& lse, const Tensor& delta,
                                                     const Tensor& grad, const PackedGraph& graph,
                                                     double negative_slope, std::string_view op) {
  Operands operands(op, x, graph);
  const SymInt& rows = operands.graph.targets();
  const Tensor weights = operands.new_per_head(operands.graph.edges());
  return {operands.dots(
              {.targets = operands.per_channel("grad", grad, rows, x.scalar_type()),
               .scores = operands.scores(source_score, target_score, edge_score, negative_slope),
               .factor = operands.per_head("factor", factor, operands.graph.edges()),
               .lse = operands.per_head("lse", lse, rows),
               .delta = operands.per_head("delta", delta, rows),
               .weights = core::output_data(weights)}),
          weights};
}

Tensor launch_degree_check(const Tensor& degrees, std::string_view op) {
  core::check_one_dimensional(op, "degrees", degrees);
  TORCH_CHECK(degrees.scalar_type() == core::sum_dtype(degrees.scalar_type()), op,
              ": degrees must be float32 or float64, but are ", degrees.scalar_type());
  if (degrees.is_meta()) {
    return core::allocate(degrees.sym_sizes(), at::kBool, degrees.device());
  }
  const Tensor dense = degrees.contiguous();
  core::Launch(op, dense.device())(DegreeParams{.is_double = dense.element_size() == 8,
                                                .nodes = dense.numel(),
                                                .degrees = core::input_data(dense)});
  return dense.eq(0);
}

}  // namespace offgrid::graph
