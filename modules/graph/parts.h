// What the graph layers share.
#pragma once

#include <cstdint>
#include <string_view>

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

// Takes and returns [nodes, ..].
using Gather = c10::function_ref<at::Tensor(const at::Tensor&)>;

// `gather` for an `x` of [.., nodes, channels].
at::Tensor aggregate(const at::Tensor& x, Gather gather);

// A linear map of a sum or mean. The two commute, so the edges carry the narrower of its two sides.
at::Tensor aggregate_linear(const at::Tensor& x, Gather gather, const at::Tensor& weight,
                            const at::Tensor& bias);

}  // namespace offgrid::nn::detail
