// What the graph layers share.
#pragma once

#include <cstdint>
#include <string_view>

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

// ops::gather_reduce for an `x` of [.., nodes, channels].
at::Tensor aggregate(const at::Tensor& x, const ops::GraphPlan& plan, const at::Tensor& weight,
                     std::string_view reduce);

// `lin` of a sum or mean. The two commute, so the edges carry the narrower of its two sides.
at::Tensor aggregate_linear(const at::Tensor& x, const ops::GraphPlan& plan,
                            const at::Tensor& weight, std::string_view reduce,
                            const at::Tensor& lin_weight, const at::Tensor& bias);

}  // namespace offgrid::nn::detail
