#include "offgrid/nn/interaction.h"

#include <utility>
#include <vector>

#include <ATen/ATen.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/normalization.h>

#include "offgrid/ops/messages.h"
#include "offgrid/ops/scatter.h"

#include "parts.h"

namespace offgrid::nn {
namespace {

using at::Tensor;
using torch::nn::Linear;
using torch::nn::Sequential;

// Without `first`, the model starts at the first activation.
Sequential mesh_model(std::string_view layer, const std::optional<Linear>& first,
                      int64_t output_dim, const MeshBlockOptions& options, bool has_norm) {
  detail::check_positive(layer, "output_dim", output_dim);
  detail::check_positive(layer, "hidden_layers", options.hidden_layers());
  TORCH_CHECK(options.activation() == "relu" || options.activation() == "silu", layer,
              ": activation must be relu or silu, but is '", options.activation(), "'");
  TORCH_CHECK(options.aggregation() == "sum" || options.aggregation() == "mean", layer,
              ": aggregation must be sum or mean, but is '", options.aggregation(), "'");
  Sequential model;
  if (first.has_value()) {
    model->push_back(*first);
  }
  for (int64_t i = 1; i <= options.hidden_layers(); ++i) {
    if (options.activation() == "relu") {
      model->push_back(torch::nn::ReLU(torch::nn::ReLUOptions(/*inplace=*/true)));
    } else {
      model->push_back(torch::nn::SiLU());
    }
    model->push_back(Linear(options.hidden_dim(),
                            i < options.hidden_layers() ? options.hidden_dim() : output_dim));
  }
  if (has_norm) {
    model->push_back(torch::nn::LayerNorm(torch::nn::LayerNormOptions({output_dim})));
  }
  return model;
}

Linear first_mesh_layer(std::string_view layer, std::initializer_list<int64_t> input_dims,
                        const MeshBlockOptions& options) {
  int64_t width = 0;
  for (const int64_t dim : input_dims) {
    detail::check_positive(layer, "an input's width", dim);
    width += dim;
  }
  detail::check_positive(layer, "hidden_dim", options.hidden_dim());
  // NOLINTNEXTLINE(modernize-return-braced-init-list): the constructor is explicit.
  return Linear(width, options.hidden_dim());
}

void check_rows(std::string_view layer, std::string_view name, const Tensor& x, int64_t channels) {
  TORCH_CHECK(x.dim() == 2 && x.size(1) == channels, layer, ": ", name, " must be [rows, ",
              channels, "], but has shape ", x.sizes());
}

// The parameters of a model that ends in LayerNorm.
ops::NormedMlp normed_layers(const Sequential& model, const MeshBlockOptions& options,
                             bool adds_input) {
  const auto is_expected = [&](const torch::nn::Module& child, size_t from_end) {
    if (from_end == 0 || from_end % 2 == 1) {
      return from_end == 0 ? child.as<torch::nn::LayerNorm>() != nullptr
                           : child.as<Linear>() != nullptr;
    }
    return options.activation() == "relu" ? child.as<torch::nn::ReLU>() != nullptr
                                          : child.as<torch::nn::SiLU>() != nullptr;
  };
  for (size_t i = 0; i < model->size(); ++i) {
    TORCH_CHECK(is_expected(*model->ptr(i), model->size() - 1 - i),
                "an interaction network's MLP must be Linear layers with ", options.activation(),
                " between them, and then LayerNorm, but module ", i, " of its ", model->size(),
                " is ", model->ptr(i)->name());
  }
  const auto& norm = model->at<torch::nn::LayerNormImpl>(model->size() - 1);
  ops::NormedMlp mlp{.activation = options.activation(),
                     .norm_weight = norm.weight,
                     .norm_bias = norm.bias,
                     .eps = norm.options.eps(),
                     .adds_input = adds_input};
  for (const auto& child : model->children()) {
    if (const auto* linear = child->as<Linear>(); linear != nullptr) {
      mlp.weights.push_back(linear->weight);
      mlp.biases.push_back(linear->bias);
    }
  }
  return mlp;
}

Tensor updated_targets(const MeshGraphMLP& node_mlp, const Tensor& messages, const Tensor& x,
                       const ops::GraphPlan& plan) {
  const Tensor aggregate = ops::scatter(messages, plan.by_target(), 0, std::nullopt, std::nullopt,
                                        node_mlp->options.aggregation());
  ops::NormedMlp mlp = normed_layers(node_mlp->model, node_mlp->options, /*adds_input=*/true);
  const std::vector<Tensor> blocks =
      mlp.weights.front().split_with_sizes({aggregate.size(1), x.size(1)}, 1);
  mlp.weights.front() = blocks[1];
  return ops::normed_mlp(x, mlp, at::linear(aggregate, blocks[0]));
}

ops::GraphPlan plan_between(std::string_view layer, const MeshEdgeDims& dims,
                            const Tensor& edge_attr, const Tensor& x_src, const Tensor& x_dst,
                            const ops::Edges& edges) {
  check_rows(layer, "the sources", x_src, dims.sources);
  check_rows(layer, "the targets", x_dst, dims.targets);
  TORCH_CHECK(detail::edge_features(layer, edge_attr, edges, dims.edges).is_same(edge_attr) &&
                  edge_attr.defined(),
              layer, ": edge_attr must be [E, ", dims.edges, "]");
  return edges.plan(layer, x_src.size(0), x_dst.size(0));
}

}  // namespace

MeshGraphMLPImpl::MeshGraphMLPImpl(int64_t input_dim_, int64_t output_dim_,
                                   MeshBlockOptions options_, bool has_norm_)
    : input_dim(input_dim_),
      output_dim(output_dim_),
      options(std::move(options_)),
      has_norm(has_norm_) {
  MeshGraphMLPImpl::reset();
}

void MeshGraphMLPImpl::reset() {
  constexpr std::string_view kLayer = "MeshGraphMLP";
  model =
      register_module("model", mesh_model(kLayer, first_mesh_layer(kLayer, {input_dim}, options),
                                          output_dim, options, has_norm));
}

Tensor MeshGraphMLPImpl::forward(const Tensor& x) {
  detail::check_nodes("MeshGraphMLP", "x", x, input_dim);
  if (!has_norm) {
    return model->forward(x);
  }
  return ops::normed_mlp(x.flatten(0, -2), normed_layers(model, options, /*adds_input=*/false))
      .unflatten(0, x.sizes().slice(0, x.dim() - 1));
}

MeshEdgeMLPImpl::MeshEdgeMLPImpl(MeshEdgeDims input_dims_, int64_t output_dim_,
                                 MeshBlockOptions options_)
    : input_dims(input_dims_), output_dim(output_dim_), options(std::move(options_)) {
  MeshEdgeMLPImpl::reset();
}

void MeshEdgeMLPImpl::reset() {
  constexpr std::string_view kLayer = "MeshEdgeMLP";
  const auto [edges, sources, targets] = input_dims;
  const Linear first = first_mesh_layer(kLayer, {edges, sources, targets}, options);
  if (options.do_concat_trick()) {
    const std::vector<Tensor> blocks =
        first->weight.detach().split_with_sizes({edges, sources, targets}, 1);
    lin_efeat = register_parameter("lin_efeat", blocks[0].clone(at::MemoryFormat::Contiguous));
    lin_src = register_parameter("lin_src", blocks[1].clone(at::MemoryFormat::Contiguous));
    lin_dst = register_parameter("lin_dst", blocks[2].clone(at::MemoryFormat::Contiguous));
    bias = register_parameter("bias", first->bias.detach());
  }
  model = register_module(
      "model", mesh_model(kLayer, options.do_concat_trick() ? std::nullopt : std::optional(first),
                          output_dim, options, /*has_norm=*/true));
}

Tensor MeshEdgeMLPImpl::forward(const Tensor& edge_attr, const Tensor& x_src, const Tensor& x_dst,
                                const ops::Edges& edges, bool adds_input) {
  const ops::GraphPlan plan =
      plan_between("MeshEdgeMLP", input_dims, edge_attr, x_src, x_dst, edges);
  ops::NormedMlp mlp = normed_layers(model, options, adds_input);
  std::vector<Tensor> blocks{lin_efeat, lin_src, lin_dst};
  if (options.do_concat_trick()) {
    mlp.weights.insert(mlp.weights.begin(), lin_efeat);
    mlp.biases.insert(mlp.biases.begin(), bias);
  } else {
    blocks = mlp.weights.front().split_with_sizes(
        {input_dims.edges, input_dims.sources, input_dims.targets}, 1);
    mlp.weights.front() = blocks[0];
  }
  return ops::edge_mlp(edge_attr, at::linear(x_src, blocks[1]), at::linear(x_dst, blocks[2]), plan,
                       mlp);
}

MeshEdgeBlockImpl::MeshEdgeBlockImpl(int64_t node_dim_, int64_t edge_dim_,
                                     MeshBlockOptions options_)
    : node_dim(node_dim_), edge_dim(edge_dim_), options(std::move(options_)) {
  MeshEdgeBlockImpl::reset();
}

void MeshEdgeBlockImpl::reset() {
  edge_mlp = register_module(
      "edge_mlp", MeshEdgeMLP(MeshEdgeDims{edge_dim, node_dim, node_dim}, edge_dim, options));
}

Tensor MeshEdgeBlockImpl::forward(const Tensor& edge_attr, const Tensor& x,
                                  const ops::Edges& edges) {
  return edge_mlp(edge_attr, x, x, edges, /*adds_input=*/true);
}

MeshNodeBlockImpl::MeshNodeBlockImpl(int64_t node_dim_, int64_t edge_dim_,
                                     MeshBlockOptions options_)
    : node_dim(node_dim_), edge_dim(edge_dim_), options(std::move(options_)) {
  MeshNodeBlockImpl::reset();
}

void MeshNodeBlockImpl::reset() {
  node_mlp = register_module("node_mlp", MeshGraphMLP(edge_dim + node_dim, node_dim, options));
}

Tensor MeshNodeBlockImpl::forward(const Tensor& edge_attr, const Tensor& x,
                                  const ops::Edges& edges) {
  return updated_targets(
      node_mlp, edge_attr, x,
      plan_between("MeshNodeBlock", {edge_dim, node_dim, node_dim}, edge_attr, x, x, edges));
}

MeshGraphEncoderImpl::MeshGraphEncoderImpl(MeshEdgeDims dims_, int64_t message_dim_,
                                           MeshBlockOptions options_)
    : dims(dims_), message_dim(message_dim_), options(std::move(options_)) {
  MeshGraphEncoderImpl::reset();
}

void MeshGraphEncoderImpl::reset() {
  edge_mlp = register_module("edge_mlp", MeshEdgeMLP(dims, message_dim, options));
  src_node_mlp = register_module("src_node_mlp", MeshGraphMLP(dims.sources, dims.sources, options));
  dst_node_mlp = register_module("dst_node_mlp",
                                 MeshGraphMLP(message_dim + dims.targets, dims.targets, options));
}

MeshEncoding MeshGraphEncoderImpl::forward(const Tensor& edge_attr, const Tensor& x_src,
                                           const Tensor& x_dst, const ops::Edges& edges) {
  const ops::GraphPlan plan =
      plan_between("MeshGraphEncoder", dims, edge_attr, x_src, x_dst, edges);
  return {x_src + src_node_mlp(x_src),
          updated_targets(dst_node_mlp, edge_mlp(edge_attr, x_src, x_dst, plan), x_dst, plan)};
}

MeshGraphDecoderImpl::MeshGraphDecoderImpl(MeshEdgeDims dims_, int64_t message_dim_,
                                           MeshBlockOptions options_)
    : dims(dims_), message_dim(message_dim_), options(std::move(options_)) {
  MeshGraphDecoderImpl::reset();
}

void MeshGraphDecoderImpl::reset() {
  edge_mlp = register_module("edge_mlp", MeshEdgeMLP(dims, message_dim, options));
  node_mlp =
      register_module("node_mlp", MeshGraphMLP(message_dim + dims.targets, dims.targets, options));
}

Tensor MeshGraphDecoderImpl::forward(const Tensor& edge_attr, const Tensor& x_src,
                                     const Tensor& x_dst, const ops::Edges& edges) {
  const ops::GraphPlan plan =
      plan_between("MeshGraphDecoder", dims, edge_attr, x_src, x_dst, edges);
  return updated_targets(node_mlp, edge_mlp(edge_attr, x_src, x_dst, plan), x_dst, plan);
}

}  // namespace offgrid::nn
