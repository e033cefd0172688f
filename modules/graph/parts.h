// What the graph layers share.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include <c10/util/FunctionRef.h>

#include "offgrid/nn/graph.h"

namespace offgrid::nn::detail {

void check_positive(std::string_view layer, std::string_view name, int64_t value);

// [.., nodes, channels].
void check_nodes(std::string_view layer, std::string_view name, const at::Tensor& x,
                 int64_t channels);

// Uniform, with a variance that suits the last two sizes.
at::Tensor glorot(at::IntArrayRef sizes);

// Without a bias.
torch::nn::Linear glorot_linear(int64_t in_channels, int64_t out_channels);

void check_dropout(std::string_view layer, double dropout);
void check_fill_value(std::string_view layer, const GATConvOptions::FillValue& fill_value);

// [E, edge_dim], from that or from [E]. Undefined stays so.
at::Tensor edge_features(std::string_view layer, const at::Tensor& edge_attr,
                         const ops::Edges& edges, std::optional<int64_t> edge_dim);

// The checked arguments of a layer with edge features.
struct LayerInputs {
  struct Given {
    const at::Tensor& x;
    const ops::Edges& edges;
    const at::Tensor& edge_attr;
    const at::Tensor& x_dst;
  };
  struct Channels {
    int64_t sources;
    int64_t targets;
    std::optional<int64_t> edges;
  };

  // With `loop_fill`, each node gets a new self loop, whose features it describes.
  LayerInputs(std::string_view layer, const Given& given, const Channels& channels,
              const GATConvOptions::FillValue* loop_fill);

  at::Tensor targets;
  at::Tensor features;  // may be undefined
  ops::GraphPlan plan;
};

at::Tensor apply_linear(const at::Tensor& x, const torch::nn::Linear& layer);

at::Tensor add_bias(const at::Tensor& y, const at::Tensor& bias);

struct Projection {
  at::Tensor x;
  at::Tensor weight;
  at::Tensor bias;  // may be undefined
};

// at::linear of each.
std::vector<at::Tensor> project(const std::vector<Projection>& projections);

// [N, H, C] joined or averaged, plus res(x_dst) and the bias where they exist.
at::Tensor join_heads(const at::Tensor& heads, bool concat, torch::nn::Linear res,
                      const at::Tensor& x_dst, const at::Tensor& bias);

// Takes and returns [nodes, ..].
using Gather = c10::function_ref<at::Tensor(const at::Tensor&)>;

// `gather` for an `x` of [.., nodes, channels].
at::Tensor aggregate(const at::Tensor& x, Gather gather);

// A linear map of a sum or mean. The two commute, so the edges carry the narrower of its two sides.
at::Tensor aggregate_linear(const at::Tensor& x, Gather gather, const at::Tensor& weight,
                            const at::Tensor& bias);

}  // namespace offgrid::nn::detail
