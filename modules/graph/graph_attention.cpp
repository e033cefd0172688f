#include "offgrid/nn/graph_attention.h"

#include <cmath>
#include <utility>
#include <vector>

#include <ATen/ATen.h>

#include "offgrid/ops/messages.h"
#include "offgrid/ops/scatter.h"

#include "parts.h"

namespace offgrid::nn {
namespace {

using at::Tensor;
using torch::nn::Linear;
using torch::nn::LinearOptions;

constexpr std::string_view kGatV2 = "GATv2Conv";
constexpr std::string_view kTransformerConv = "TransformerConv";

struct Attended {
  Tensor y;
  ops::GraphPlan plan;
  Tensor alpha;

  [[nodiscard]] GATConvOutput with_edges() const {
    return {y, plan.edge_index(), alpha.to(y.scalar_type())};
  }
};

template <class Options>
void check_attention_options(std::string_view layer, const Options& options) {
  for (const int64_t channels : *options.in_channels()) {
    detail::check_positive(layer, "in_channels", channels);
  }
  detail::check_positive(layer, "out_channels", options.out_channels());
  detail::check_positive(layer, "heads", options.heads());
  detail::check_positive(layer, "edge_dim", options.edge_dim().value_or(1));
  detail::check_dropout(layer, options.dropout());
}

template <class Options>
detail::LayerInputs::Channels channels_of(const Options& options) {
  return {options.in_channels()->front(), options.in_channels()->back(), options.edge_dim()};
}

template <class Layer>
Tensor attention_weights(const Layer& layer, const Tensor& scores, const ops::GraphPlan& plan) {
  return at::dropout(ops::scatter_softmax(scores, plan.by_target(), 0), layer.options.dropout(),
                     layer.is_training());
}

// Whether one op can do the scores, the softmax and the sum. Only CUDA has a kernel for that.
template <class Layer>
bool skips_weights(const Layer& layer, const detail::LayerInputs& in, bool returns_weights) {
  return in.targets.is_cuda() && !returns_weights && !in.features.defined() &&
         (layer.options.dropout() == 0 || !layer.is_training());
}

Attended attend(GATv2ConvImpl& layer, const detail::LayerInputs::Given& given,
                bool returns_weights) {
  const GATv2ConvOptions& options = layer.options;
  const detail::LayerInputs in(kGatV2, given, channels_of(options),
                               options.add_self_loops() ? &options.fill_value() : nullptr);
  const std::vector<int64_t> heads{options.heads(), options.out_channels()};
  std::vector<detail::Projection> projections{{given.x, layer.lin_l->weight, layer.lin_l->bias}};
  if (!options.share_weights() || given.x_dst.defined()) {
    projections.push_back({in.targets, layer.lin_r->weight, layer.lin_r->bias});
  }
  const std::vector<Tensor> projected = detail::project(projections);
  const Tensor sources = projected.front().unflatten(1, heads);
  const Tensor targets = projected.back().unflatten(1, heads);
  const Tensor att = layer.att.squeeze(0);
  Tensor alpha;
  Tensor y;
  if (skips_weights(layer, in, returns_weights)) {
    y = ops::gather_additive_attention(sources, targets, att, in.plan, options.negative_slope());
  } else {
    const Tensor scores = ops::additive_scores(
        sources, targets, att, in.plan, in.features,
        in.features.defined() ? layer.lin_edge->weight : Tensor(), options.negative_slope());
    alpha = attention_weights(layer, scores, in.plan);
    y = ops::gather_reduce(sources, in.plan, alpha);
  }
  return {detail::join_heads(y, options.concat(), layer.res, in.targets, layer.bias), in.plan,
          alpha};
}

// lin_edge moves to the nodes: q . (W a) is (W^T q) . a, and the sum of alpha W a is W times the
// sum of alpha a. The heads take turns, since they all read the same features.
class EdgeTerms {
 public:
  EdgeTerms(const detail::LayerInputs& in, Tensor weight, at::ScalarType dtype)
      : plan_(in.plan.from_edges_to_targets()),
        features_(in.features.to(dtype)),
        weight_(std::move(weight)) {}

  [[nodiscard]] Tensor scores(const Tensor& queries) const {
    std::vector<Tensor> by_head;
    for (const Tensor& query : queries.transpose(0, 1).bmm(weight_).unbind()) {
      by_head.push_back(ops::edge_dot(features_.unsqueeze(1), query.unsqueeze(1), plan_));
    }
    return at::cat(by_head, 1);
  }

  [[nodiscard]] Tensor values(const Tensor& alpha) const {
    std::vector<Tensor> by_head;
    for (const Tensor& weights : alpha.unbind(1)) {
      by_head.push_back(ops::gather_reduce(features_, plan_, weights));
    }
    return at::stack(by_head).bmm(weight_.transpose(1, 2)).transpose(0, 1);
  }

 private:
  ops::GraphPlan plan_;
  Tensor features_;
  Tensor weight_;  // [H, C, edge_dim]
};

Attended attend(TransformerConvImpl& layer, const detail::LayerInputs::Given& given,
                bool returns_weights) {
  const TransformerConvOptions& options = layer.options;
  const detail::LayerInputs in(kTransformerConv, given, channels_of(options), nullptr);
  const std::vector<int64_t> heads{options.heads(), options.out_channels()};
  // Scaling the weights spares a pass over the queries or the scores.
  const double scale = 1 / std::sqrt(static_cast<double>(options.out_channels()));
  const Tensor& query_bias = layer.lin_query->bias;
  std::vector<detail::Projection> projections{
      {given.x, layer.lin_key->weight, layer.lin_key->bias},
      {given.x, layer.lin_value->weight, layer.lin_value->bias},
      {in.targets, layer.lin_query->weight * scale,
       query_bias.defined() ? query_bias * scale : query_bias}};
  if (options.root_weight()) {
    projections.push_back({in.targets, layer.lin_skip->weight, layer.lin_skip->bias});
  }
  const std::vector<Tensor> projected = detail::project(projections);
  const Tensor keys = projected[0].unflatten(1, heads);
  const Tensor values = projected[1].unflatten(1, heads);
  const Tensor queries = projected[2].unflatten(1, heads);
  Tensor alpha;
  Tensor y;
  if (skips_weights(layer, in, returns_weights)) {
    y = ops::gather_dot_attention(keys, queries, values, in.plan);
  } else if (in.features.defined()) {
    const EdgeTerms terms(in, layer.lin_edge->weight.unflatten(0, heads), queries.scalar_type());
    alpha = attention_weights(layer, ops::edge_dot(keys, queries, in.plan) + terms.scores(queries),
                              in.plan);
    y = ops::gather_reduce(values, in.plan, alpha) + terms.values(alpha);
  } else {
    alpha = attention_weights(layer, ops::edge_dot(keys, queries, in.plan), in.plan);
    y = ops::gather_reduce(values, in.plan, alpha);
  }
  y = options.concat() ? y.flatten(1) : y.mean(1);
  if (options.root_weight()) {
    const Tensor& root = projected[3];
    y = layer.lin_beta.is_empty()
            ? y + root
            : at::addcmul(y, layer.lin_beta(at::cat({y, root, y - root}, 1)).sigmoid(), root - y);
  }
  return {y, in.plan, alpha};
}

}  // namespace

GATv2ConvImpl::GATv2ConvImpl(GATv2ConvOptions options_) : options(std::move(options_)) {
  GATv2ConvImpl::reset();
}

GATv2ConvImpl::GATv2ConvImpl(int64_t in_channels, int64_t out_channels, int64_t heads)
    : GATv2ConvImpl(GATv2ConvOptions(in_channels, out_channels).heads(heads)) {}

void GATv2ConvImpl::reset() {
  check_attention_options(kGatV2, options);
  detail::check_fill_value(kGatV2, options.fill_value());
  const auto [sources, targets, edge_dim] = channels_of(options);
  TORCH_CHECK(!options.share_weights() || sources == targets, kGatV2,
              ": share_weights needs equal in_channels, but they are ", sources, " and ", targets);
  const int64_t width = options.heads() * options.out_channels();
  const auto projection = [&](int64_t channels) {
    Linear linear(LinearOptions(channels, width).bias(options.bias()));
    linear->weight.detach().copy_(detail::glorot(linear->weight.sizes()));
    return linear;
  };
  lin_l = register_module("lin_l", projection(sources));
  lin_r = register_module("lin_r", options.share_weights() ? lin_l : projection(targets));
  att = register_parameter("att", detail::glorot({1, options.heads(), options.out_channels()}));
  if (edge_dim.has_value()) {
    lin_edge = register_module("lin_edge", detail::glorot_linear(*edge_dim, width));
  }
  const int64_t result_width = options.concat() ? width : options.out_channels();
  if (options.residual()) {
    res = register_module("res", detail::glorot_linear(targets, result_width));
  }
  if (options.bias()) {
    bias = register_parameter("bias", torch::zeros({result_width}));
  }
}

Tensor GATv2ConvImpl::forward(const Tensor& x, const ops::Edges& edges, const Tensor& edge_attr,
                              const Tensor& x_dst) {
  return attend(*this, {x, edges, edge_attr, x_dst}, /*returns_weights=*/false).y;
}

GATConvOutput GATv2ConvImpl::forward_with_attention(const Tensor& x, const ops::Edges& edges,
                                                    const Tensor& edge_attr, const Tensor& x_dst) {
  return attend(*this, {x, edges, edge_attr, x_dst}, /*returns_weights=*/true).with_edges();
}

void GATv2ConvImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::GATv2Conv(" << options.in_channels() << ", " << options.out_channels()
         << ", heads=" << options.heads() << ")";
}

TransformerConvImpl::TransformerConvImpl(const TransformerConvOptions& options_)
    : options(options_) {
  TransformerConvImpl::reset();
}

TransformerConvImpl::TransformerConvImpl(int64_t in_channels, int64_t out_channels, int64_t heads)
    : TransformerConvImpl(TransformerConvOptions(in_channels, out_channels).heads(heads)) {}

void TransformerConvImpl::reset() {
  check_attention_options(kTransformerConv, options);
  const auto [sources, targets, edge_dim] = channels_of(options);
  const int64_t width = options.heads() * options.out_channels();
  const int64_t result_width = options.concat() ? width : options.out_channels();
  const auto linear = [&](const char* name, int64_t in, int64_t out, bool has_bias) {
    return register_module(name, Linear(LinearOptions(in, out).bias(has_bias)));
  };
  lin_key = linear("lin_key", sources, width, options.bias());
  lin_query = linear("lin_query", targets, width, options.bias());
  lin_value = linear("lin_value", sources, width, options.bias());
  if (edge_dim.has_value()) {
    lin_edge = linear("lin_edge", *edge_dim, width, false);
  }
  lin_skip = linear("lin_skip", targets, result_width, options.bias());
  if (options.beta() && options.root_weight()) {
    lin_beta = linear("lin_beta", 3 * result_width, 1, false);
  }
}

Tensor TransformerConvImpl::forward(const Tensor& x, const ops::Edges& edges,
                                    const Tensor& edge_attr, const Tensor& x_dst) {
  return attend(*this, {x, edges, edge_attr, x_dst}, /*returns_weights=*/false).y;
}

GATConvOutput TransformerConvImpl::forward_with_attention(const Tensor& x, const ops::Edges& edges,
                                                          const Tensor& edge_attr,
                                                          const Tensor& x_dst) {
  return attend(*this, {x, edges, edge_attr, x_dst}, /*returns_weights=*/true).with_edges();
}

void TransformerConvImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::TransformerConv(" << options.in_channels() << ", "
         << options.out_channels() << ", heads=" << options.heads() << ")";
}

}  // namespace offgrid::nn
