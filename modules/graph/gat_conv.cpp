#include <algorithm>
#include <utility>

#include <ATen/ATen.h>

#include "offgrid/ops/scatter.h"

#include "parts.h"

namespace offgrid::nn {
namespace {

using at::Tensor;

constexpr std::string_view kGat = "GATConv";

}  // namespace

struct GATConvImpl::Terms {
  ops::GraphPlan plan;
  Tensor messages;  // [M, H, C]
  Tensor source_score;
  Tensor target_score;
  Tensor edge_score;  // may be undefined
};

GATConvImpl::GATConvImpl(GATConvOptions options_) : options(std::move(options_)) {
  GATConvImpl::reset();
}

GATConvImpl::GATConvImpl(int64_t in_channels, int64_t out_channels, int64_t heads)
    : GATConvImpl(GATConvOptions(in_channels, out_channels).heads(heads)) {}

void GATConvImpl::reset() {
  const int64_t target_channels = options.dst_channels().value_or(options.in_channels());
  detail::check_positive(kGat, "in_channels", options.in_channels());
  detail::check_positive(kGat, "dst_channels", target_channels);
  detail::check_positive(kGat, "out_channels", options.out_channels());
  detail::check_positive(kGat, "heads", options.heads());
  detail::check_positive(kGat, "edge_dim", options.edge_dim().value_or(1));
  detail::check_dropout(kGat, options.dropout());
  detail::check_fill_value(kGat, options.fill_value());

  const int64_t width = options.heads() * options.out_channels();
  const auto linear = [&](const char* name, int64_t in_channels, int64_t out_channels) {
    return register_module(name, detail::glorot_linear(in_channels, out_channels));
  };
  const auto attention = [&](const char* name) {
    return register_parameter(name, detail::glorot({1, options.heads(), options.out_channels()}));
  };
  if (options.dst_channels().has_value()) {
    lin_src = linear("lin_src", options.in_channels(), width);
    lin_dst = linear("lin_dst", target_channels, width);
  } else {
    lin_src = lin_dst = linear("lin", options.in_channels(), width);
  }
  att_src = attention("att_src");
  att_dst = attention("att_dst");
  if (const auto edge_dim = options.edge_dim()) {
    lin_edge = linear("lin_edge", *edge_dim, width);
    att_edge = attention("att_edge");
  }
  const int64_t result_width = options.concat() ? width : options.out_channels();
  if (options.residual()) {
    res = linear("res", target_channels, result_width);
  }
  if (options.bias()) {
    bias = register_parameter("bias", torch::zeros({result_width}));
  }
}

GATConvImpl::Terms GATConvImpl::terms_of(const Tensor& x, const ops::Edges& edges,
                                         const Tensor& edge_attr, const Tensor& x_dst) {
  const detail::LayerInputs in(
      kGat, {x, edges, edge_attr, x_dst},
      {lin_src->options.in_features(), lin_dst->options.in_features(), options.edge_dim()},
      options.add_self_loops() ? &options.fill_value() : nullptr);
  const std::vector<int64_t> heads{options.heads(), options.out_channels()};
  // A score needs no [rows, H, C]: its vector folds into the projection.
  const auto score = [&](const Tensor& rows, const torch::nn::Linear& lin, const Tensor& att) {
    return at::linear(rows, (lin->weight.unflatten(0, heads) * att[0].unsqueeze(2)).sum(1));
  };
  Terms terms{.plan = in.plan, .messages = lin_src(x).unflatten(1, heads)};
  terms.source_score = (terms.messages * att_src).sum(2);
  terms.target_score = x_dst.defined() || options.dst_channels().has_value()
                           ? score(in.targets, lin_dst, att_dst)
                           : (terms.messages * att_dst).sum(2);
  if (in.features.defined()) {
    terms.edge_score = score(in.features, lin_edge, att_edge);
  }
  return terms;
}

Tensor GATConvImpl::join_heads(const Tensor& heads, const Tensor& x_dst) {
  const Tensor y = detail::join_heads(heads, options.concat(), res, x_dst, bias);
  // The backward pass reads `heads`, and the caller may change the result in place.
  return y.requires_grad() && y.is_alias_of(heads) ? y.clone() : y;
}

Tensor GATConvImpl::forward(const Tensor& x, const ops::Edges& edges, const Tensor& edge_attr,
                            const Tensor& x_dst) {
  const Terms terms = terms_of(x, edges, edge_attr, x_dst);
  Tensor kept;
  if (is_training() && options.dropout() > 0) {
    kept = at::dropout(terms.source_score.new_ones({terms.plan.num_edges(), options.heads()}),
                       options.dropout(), /*train=*/true);
  }
  return join_heads(
      ops::gather_attention(terms.messages, terms.plan, terms.source_score, terms.target_score,
                            terms.edge_score, kept, options.negative_slope()),
      x_dst.defined() ? x_dst : x);
}

GATConvOutput GATConvImpl::forward_with_attention(const Tensor& x, const ops::Edges& edges,
                                                  const Tensor& edge_attr, const Tensor& x_dst) {
  const Terms terms = terms_of(x, edges, edge_attr, x_dst);
  Tensor scores = ops::gather_groups(terms.source_score, terms.plan.by_source(), 0) +
                  ops::gather_groups(terms.target_score, terms.plan.by_target(), 0);
  if (terms.edge_score.defined()) {
    scores = scores + terms.edge_score;
  }
  const Tensor alpha =
      at::dropout(ops::scatter_softmax(at::leaky_relu(scores, options.negative_slope()),
                                       terms.plan.by_target(), 0),
                  options.dropout(), is_training());
  return {.y = join_heads(ops::gather_reduce(terms.messages, terms.plan, alpha),
                          x_dst.defined() ? x_dst : x),
          .edge_index = terms.plan.edge_index(),
          .alpha = alpha};
}

void GATConvImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::GATConv(" << options.in_channels() << ", " << options.out_channels()
         << ", heads=" << options.heads() << ")";
}

}  // namespace offgrid::nn
