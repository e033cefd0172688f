// From the scatter family's reference files to calls.
#include <torch/nn/modules.h>

#include "offgrid/offgrid.h"

#include "support/reference_case.h"

namespace offgrid::test {
namespace {

using Case = ReferenceCase;
using Outputs = ReferenceCase::Outputs;
using torch::nn::Linear;

Outputs only(const Tensor& out) { return {{"out", out}}; }

Outputs with_arg(const std::tuple<Tensor, Tensor>& pair) {
  return {{"out", std::get<0>(pair)}, {"arg", std::get<1>(pair)}};
}

int64_t dim(const Case& c) { return c.arg<int64_t>("dim"); }
std::optional<int64_t> dim_size(const Case& c) { return c.optional_arg<int64_t>("dim_size"); }
std::string reduce(const Case& c) { return c.arg<std::string>("reduce"); }
bool is_extreme(const Case& c) { return reduce(c) == "min" || reduce(c) == "max"; }

std::optional<Tensor> out(Case& c) {
  const std::optional<Tensor> old = c.optional_input("out");
  return old.has_value() ? std::optional(old->clone()) : std::nullopt;
}

std::optional<at::ScalarType> dtype(const Case& c) {
  static const std::map<std::string, at::ScalarType> types{
      {"int16", at::kShort}, {"int32", at::kInt}, {"int64", at::kLong}};
  const auto name = c.optional_arg<std::string>("dtype");
  return name.has_value() ? std::optional(types.at(*name)) : std::nullopt;
}

Outputs scatter(Case& c) {
  const ops::ReduceOptions options{
      .tie = c.optional_arg<std::string>("tie") == "last" ? ops::Tie::kLast : ops::Tie::kFirst};
  if (is_extreme(c)) {
    const auto op = reduce(c) == "min" ? ops::scatter_min : ops::scatter_max;
    return with_arg(op(c.input("src"), c.input("index"), dim(c), out(c), dim_size(c), options));
  }
  return only(
      ops::scatter(c.input("src"), c.input("index"), dim(c), out(c), dim_size(c), reduce(c)));
}

Outputs segment_coo(Case& c) {
  if (is_extreme(c)) {
    const auto op = reduce(c) == "min" ? ops::segment_min_coo : ops::segment_max_coo;
    return with_arg(op(c.input("src"), c.input("index"), out(c), dim_size(c), {}));
  }
  return only(ops::segment_coo(c.input("src"), c.input("index"), out(c), dim_size(c), reduce(c)));
}

Outputs segment_csr(Case& c) {
  if (is_extreme(c)) {
    const auto op = reduce(c) == "min" ? ops::segment_min_csr : ops::segment_max_csr;
    return with_arg(op(c.input("src"), c.input("indptr"), out(c), {}));
  }
  return only(ops::segment_csr(c.input("src"), c.input("indptr"), out(c), reduce(c)));
}

Outputs global_pool(Case& c) {
  static const std::map<std::string, decltype(&nn::global_add_pool)> pools{
      {"add", nn::global_add_pool}, {"mean", nn::global_mean_pool}, {"max", nn::global_max_pool}};
  return only(pools.at(reduce(c))(c.input("x"), c.input("index"), c.optional_arg<int64_t>("size")));
}

Outputs softmax_pool(Case& c) {
  nn::SoftmaxAggregation pool(nn::SoftmaxAggregationOptions()
                                  .t(c.arg<double>("t"))
                                  .learn(c.arg<bool>("learn"))
                                  .semi_grad(c.arg<bool>("semi_grad"))
                                  .channels(c.arg<int64_t>("channels")));
  c.load(*pool);
  return only(pool(c.input("x"), c.input("index"), dim_size(c)));
}

Outputs attentional_pool(Case& c) {
  const auto channels = c.arg<int64_t>("in_channels");
  const auto width = c.optional_arg<int64_t>("nn_channels");
  nn::AttentionalAggregation pool(Linear(channels, c.arg<int64_t>("gate_channels")),
                                  width.has_value() ? Linear(channels, *width) : nn::Subnetwork());
  c.load(*pool);
  return only(pool(c.input("x"), c.input("index"), dim_size(c)));
}

Outputs gin_conv(Case& c) {
  const auto hidden = c.arg<int64_t>("hidden_channels");
  nn::GINConv conv(
      torch::nn::Sequential(Linear(c.arg<int64_t>("in_channels"), hidden), torch::nn::ReLU(),
                            Linear(hidden, c.arg<int64_t>("out_channels"))),
      nn::GINConvOptions().eps(c.arg<double>("eps")).train_eps(c.arg<bool>("train_eps")));
  c.load(*conv);
  return only(conv(c.input("x"), c.input("edge_index")));
}

Outputs gather_reduce(Case& c) {
  const auto targets = c.arg<int64_t>("num_targets");
  if (is_extreme(c)) {
    const auto op = reduce(c) == "min" ? ops::gather_min : ops::gather_max;
    return with_arg(op(c.input("x"), c.input("edge_index"), c.optional_input("weight"), targets));
  }
  return only(ops::gather_reduce(c.input("x"), c.input("edge_index"), c.optional_input("weight"),
                                 reduce(c), targets));
}

Tensor or_undefined(Case& c, const std::string& name) {
  return c.optional_input(name).value_or(Tensor());
}

// One number or two.
std::vector<int64_t> in_channels(const Case& c) {
  const auto channels = c.arg<nlohmann::json>("in_channels");
  return channels.is_array() ? channels.get<std::vector<int64_t>>()
                             : std::vector{channels.get<int64_t>()};
}

Outputs gcn_conv(Case& c) {
  nn::GCNConv conv(nn::GCNConvOptions(in_channels(c).front(), c.arg<int64_t>("out_channels"))
                       .improved(c.arg<bool>("improved"))
                       .add_self_loops(c.optional_arg<bool>("add_self_loops"))
                       .normalize(c.arg<bool>("normalize"))
                       .bias(c.arg<bool>("bias")));
  c.load(*conv);
  return only(conv(c.input("x"), c.input("edge_index"), or_undefined(c, "edge_weight")));
}

Outputs sage_conv(Case& c) {
  nn::SAGEConv conv(nn::SAGEConvOptions({in_channels(c).front(), in_channels(c).back()},
                                        c.arg<int64_t>("out_channels"))
                        .aggr(c.arg<std::string>("aggr"))
                        .normalize(c.arg<bool>("normalize"))
                        .root_weight(c.arg<bool>("root_weight"))
                        .project(c.arg<bool>("project"))
                        .bias(c.arg<bool>("bias")));
  c.load(*conv);
  return only(conv(c.input("x"), c.input("edge_index"), or_undefined(c, "x_dst")));
}

// The result and its gradients are the fused ones.
Outputs gat_conv(Case& c) {
  const std::vector<int64_t> channels = in_channels(c);
  nn::GATConv conv(
      nn::GATConvOptions(channels.front(), c.arg<int64_t>("out_channels"))
          .dst_channels(channels.size() > 1 ? std::optional(channels.back()) : std::nullopt)
          .heads(c.arg<int64_t>("heads"))
          .concat(c.arg<bool>("concat"))
          .negative_slope(c.arg<double>("negative_slope"))
          .add_self_loops(c.arg<bool>("add_self_loops"))
          .edge_dim(c.optional_arg<int64_t>("edge_dim"))
          .residual(c.arg<bool>("residual"))
          .bias(c.arg<bool>("bias")));
  c.load(*conv);
  const Tensors in{c.input("x"), c.input("edge_index"), or_undefined(c, "edge_attr"),
                   or_undefined(c, "x_dst")};
  const nn::GATConvOutput separate = conv->forward_with_attention(in[0], in[1], in[2], in[3]);
  return {{"out", conv(in[0], in[1], in[2], in[3])},
          {"alpha", separate.alpha},
          {"edge_index", separate.edge_index}};
}

Outputs index_backward(Case& c) {
  return only(ops::index_backward(c.input("grad"), c.input("index"), c.input("arg"), dim(c)));
}

Outputs softmax(Case& c) {
  return only(ops::scatter_softmax(c.input("src"), c.input("index"), dim(c), dim_size(c)));
}

Outputs log_softmax(Case& c) {
  return only(ops::scatter_log_softmax(c.input("src"), c.input("index"), dim(c), dim_size(c)));
}

Outputs logsumexp(Case& c) {
  return only(
      ops::scatter_logsumexp(c.input("src"), c.input("index"), dim(c), out(c), dim_size(c)));
}

Outputs deviation(Case& c) {
  return only(ops::scatter_std(c.input("src"), c.input("index"), dim(c), dim_size(c),
                               c.arg<bool>("unbiased")));
}

Outputs gather_coo(Case& c) {
  return only(ops::gather_coo(c.input("src"), c.input("index"), out(c)));
}

Outputs gather_csr(Case& c) {
  return only(ops::gather_csr(c.input("src"), c.input("indptr"), out(c)));
}

Outputs expand_indptr(Case& c) {
  return only(ops::expand_indptr(c.input("indptr"), dtype(c), c.optional_input("node_ids"),
                                 c.optional_arg<int64_t>("output_size")));
}

Outputs index_to_indptr(Case& c) {
  return only(ops::index_to_indptr(c.input("index"), c.arg<int64_t>("size"), dtype(c)));
}

}  // namespace

ReferenceFamily scatter_reference() {
  return {.main_output = "out",
          .ops = {{"scatter", scatter},
                  {"index_backward", index_backward},
                  {"scatter_softmax", softmax},
                  {"scatter_log_softmax", log_softmax},
                  {"scatter_logsumexp", logsumexp},
                  {"scatter_std", deviation},
                  {"segment_coo", segment_coo},
                  {"segment_csr", segment_csr},
                  {"gather_coo", gather_coo},
                  {"gather_csr", gather_csr},
                  {"expand_indptr", expand_indptr},
                  {"index_to_indptr", index_to_indptr},
                  {"global_pool", global_pool},
                  {"softmax_pool", softmax_pool},
                  {"attentional_pool", attentional_pool},
                  {"gather_reduce", gather_reduce},
                  {"gcn_conv", gcn_conv},
                  {"sage_conv", sage_conv},
                  {"gat_conv", gat_conv},
                  {"gin_conv", gin_conv}}};
}

}  // namespace offgrid::test
