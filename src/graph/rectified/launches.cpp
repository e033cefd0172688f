#include "graph/rectified/launches.h"

#include <ATen/ATen.h>

#include "core/precision.h"
#include "graph/pack_launches.h"
#include "graph/rectified/kernels.h"

namespace offgrid::graph {
namespace {

using at::Tensor;

// What both ops take besides their nodes. `rows` are those of either end.
struct RectifiedEdges {
  RectifiedEdges(std::string_view op_, Tensor rows_, const std::optional<Tensor>& features_,
                 const std::optional<Tensor>& weight_, const segment::PackedGrouping& packed)
      : op(op_), rows(std::move(rows_)), graph(Adjacency::unpack(op, packed, rows)) {
    core::check_floating(op, "x", rows);
    TORCH_CHECK(rows.dim() >= 2, op, ": x must have channels, but has shape ", rows.sym_sizes());
    check_whole_packs(op, core::fixed_size(rows, -1));
    width = core::fixed(c10::multiply_integers(rows.sym_sizes().slice(1)));
    weight = sums("weight", weight_, {-1, width});
    features = weight.defined() ? sums("edge_attr", features_, {graph.edges(), weight.sym_size(0)})
                                : values("edge_attr", features_, {graph.edges(), width});
    TORCH_CHECK(features.defined() || !weight.defined(), op, ": a weight needs edge_attr");
  }

  [[nodiscard]] at::ScalarType sum_dtype() const { return core::sum_dtype(rows.scalar_type()); }
  [[nodiscard]] Tensor values(std::string_view name, const std::optional<Tensor>& tensor,
                              core::SizesRef sizes) const {
    return pack_operand(op, name, tensor, sizes, rows.scalar_type(), rows);
  }
  [[nodiscard]] Tensor sums(std::string_view name, const std::optional<Tensor>& tensor,
                            core::SizesRef sizes) const {
    return pack_operand(op, name, tensor, sizes, sum_dtype(), rows);
  }
  [[nodiscard]] Tensor checked_signs(const Tensor& signs) const {
    return pack_operand(op, "signs", signs, {graph.edges(), width / kPackLanes}, at::kByte, rows);
  }
  [[nodiscard]] Tensor fresh(core::SizesRef sizes, at::ScalarType dtype) const {
    return core::allocate(sizes, dtype, rows.device());
  }
  [[nodiscard]] Tensor fresh_signs() const {
    return fresh({graph.edges(), width / kPackLanes}, at::kByte);
  }
  // Empty for a gradient that is not wanted.
  [[nodiscard]] Tensor fresh_like(const Tensor& tensor, bool is_wanted = true) const {
    return tensor.defined() && is_wanted ? fresh(tensor.sym_sizes(), tensor.scalar_type())
                                         : fresh({0}, sum_dtype());
  }

  // Calls visit(T{}), unless the tensors are on Meta.
  template <class Visit>
  void with_values(const Visit& visit) const {
    if (!rows.is_meta()) {
      kernel::visit_floating(core::kernel_dtype(rows.scalar_type()), visit);
    }
  }

  std::string_view op;
  Tensor rows;
  Adjacency graph;
  int64_t width;
  Tensor features;
  Tensor weight;
};

struct ScoreOperands : RectifiedEdges {
  ScoreOperands(const Tensor& sources_, const Tensor& targets_, const Tensor& att_,
                const std::optional<Tensor>& features_, const std::optional<Tensor>& weight_,
                const segment::PackedGrouping& packed)
      : RectifiedEdges(kAdditiveScores, sources_, features_, weight_, packed),
        sources(values("x_src", sources_, {graph.sources(), -1, -1})),
        heads(core::fixed_size(sources, 1)),
        channels(core::fixed_size(sources, 2)),
        targets(values("x_dst", targets_, {graph.targets(), heads, channels})),
        att(sums("att", att_, {heads, channels})) {
    TORCH_CHECK(features.defined() == weight.defined(), op, ": edge_attr needs a weight");
  }

  Tensor sources;
  int64_t heads;
  int64_t channels;
  Tensor targets;
  Tensor att;
};

}  // namespace

std::tuple<Tensor, Tensor> launch_additive_scores(const Tensor& sources, const Tensor& targets,
                                                  const Tensor& att,
                                                  const std::optional<Tensor>& features,
                                                  const std::optional<Tensor>& weight,
                                                  const segment::PackedGrouping& packed,
                                                  double negative_slope) {
  const ScoreOperands in(sources, targets, att, features, weight, packed);
  const Tensor scores = in.fresh({in.graph.edges(), in.heads}, in.sum_dtype());
  const Tensor signs = in.fresh_signs();
  in.with_values([&]<class T>(T) {
    using A = kernel::Accumulator<T>;
    const auto projection = projection_of<A>(in.features, in.weight, in.width);
    core::Launch(in.op, sources.device())(kernel::ForEachPack<AdditiveScores<T>>{
        kernel::ceil_div<int64_t>(scores.size(0), kRectifiedEdges) * in.heads,
        {in.graph.ends(), scores.size(0), in.heads, input_as<T>(in.sources),
         input_as<T>(in.targets), input_as<A>(in.att), projection, static_cast<A>(negative_slope),
         core::output_as<A>(scores), core::output_as<uint8_t>(signs)},
        in.channels * (2 + projection.depth)});
  });
  return {scores, signs};
}

std::vector<Tensor> launch_additive_scores_backward(const Tensor& sources, const Tensor& targets,
                                                    const Tensor& att,
                                                    const std::optional<Tensor>& features,
                                                    const std::optional<Tensor>& weight,
                                                    const Tensor& signs, const Tensor& grad,
                                                    const segment::PackedGrouping& packed,
                                                    double negative_slope, bool for_features) {
  const ScoreOperands in(sources, targets, att, features, weight, packed);
  const Tensor bits = in.checked_signs(signs);
  const Tensor of_scores = in.sums("grad", grad, {in.graph.edges(), in.heads});
  std::vector<Tensor> out{in.fresh_like(sources), in.fresh_like(targets), in.fresh_like(att),
                          in.fresh_like(in.features, for_features), in.fresh_like(in.weight)};
  in.with_values([&]<class T>(T) {
    using A = kernel::Accumulator<T>;
    const RectifiedCotangent<T> cotangent{in.width,
                                          input_as<uint8_t>(bits),
                                          nullptr,
                                          input_as<A>(of_scores),
                                          static_cast<uint32_t>(in.heads),
                                          static_cast<uint32_t>(in.channels),
                                          static_cast<A>(negative_slope)};
    // Returns that end's share of the gradient of att.
    const auto sum_by = [&](const Adjacency& graph, const Tensor& nodes, const Tensor& gradient) {
      const Tensor shares = in.fresh(nodes.sym_sizes(), in.sum_dtype());
      launch_row_sums(
          in.op, graph, in.width, 4,
          RectifiedNodeGradient<T>{cotangent, core::output_as<T>(gradient), input_as<A>(in.att),
                                   input_as<T>(nodes), core::output_as<A>(shares)});
      return shares.sum(0);
    };
    out[2] = sum_by(in.graph.reversed(), in.sources, out[0]);
    out[2] += sum_by(in.graph, in.targets, out[1]);
    if (in.weight.defined()) {
      const Tensor moments = weight_gradient(in.op, in.graph, in.features, in.width, cotangent);
      out[2] += (moments * in.weight).sum(0).view_as(in.att);
      out[4] = moments * in.att.flatten();
      if (for_features) {
        out[3].reset();
        out[3] = feature_gradient(in.op, in.graph, in.weight * in.att.flatten(), cotangent);
      }
    }
  });
  return out;
}

std::tuple<Tensor, Tensor> launch_relu_sum(const Tensor& x, const Tensor& features,
                                           const std::optional<Tensor>& weight,
                                           const segment::PackedGrouping& packed) {
  const RectifiedEdges in(kReluSum, x, features, weight, packed);
  const Tensor sources = in.values("x", x, {in.graph.sources(), in.width});
  const Tensor out = in.fresh({in.graph.targets(), in.width}, x.scalar_type());
  const Tensor signs = in.fresh_signs();
  in.with_values([&]<class T>(T) {
    const auto projection = projection_of<kernel::Accumulator<T>>(in.features, in.weight, in.width);
    launch_row_sums(
        in.op, in.graph, in.width, 4 + projection.depth,
        ReluSum<T>{input_as<T>(sources), in.weight.defined() ? nullptr : input_as<T>(in.features),
                   projection, core::output_as<T>(out), core::output_as<uint8_t>(signs)});
  });
  return {out, signs};
}

std::vector<Tensor> launch_relu_sum_backward(const Tensor& features,
                                             const std::optional<Tensor>& weight,
                                             const Tensor& signs, const Tensor& grad,
                                             const segment::PackedGrouping& packed,
                                             bool for_features) {
  const RectifiedEdges in(kReluSum, grad, features, weight, packed);
  const Tensor bits = in.checked_signs(signs);
  const Tensor of_sums = in.values("grad", grad, {in.graph.targets(), in.width});
  std::vector<Tensor> out{in.fresh({in.graph.sources(), in.width}, grad.scalar_type()),
                          in.fresh_like(in.features, for_features), in.fresh_like(in.weight)};
  in.with_values([&]<class T>(T) {
    const RectifiedCotangent<T> cotangent{in.width, input_as<uint8_t>(bits), input_as<T>(of_sums)};
    launch_row_sums(in.op, in.graph.reversed(), in.width, 4,
                    RectifiedNodeGradient<T>{cotangent, core::output_as<T>(out[0])});
    if (in.weight.defined()) {
      out[2] = weight_gradient(in.op, in.graph, in.features, in.width, cotangent);
    }
    if (for_features && in.weight.defined()) {
      out[1].reset();
      out[1] = feature_gradient(in.op, in.graph, in.weight, cotangent);
    } else if (for_features) {
      core::Launch(in.op, grad.device())(kernel::ForEachPack<RectifiedEdgeGradient<T>>{
          out[1].numel() / kPackLanes,
          {in.graph.ends(), cotangent, core::output_as<T>(out[1])},
          kPackLanes});
    }
  });
  return out;
}

}  // namespace offgrid::graph
