// The primitives of kernels.h. Channels are whole packs. `features` [E, D] and `weight` [D, width]
// have the dtype of the sums, and come together.
#pragma once

#include <optional>
#include <string_view>
#include <tuple>
#include <vector>

#include "segment/grouping.h"

namespace offgrid::graph {

constexpr std::string_view kAdditiveScores = "additive_scores";
constexpr std::string_view kReluSum = "gather_relu_sum";

// The scores and the signs.
std::tuple<at::Tensor, at::Tensor> launch_additive_scores(
    const at::Tensor& sources, const at::Tensor& targets, const at::Tensor& att,
    const std::optional<at::Tensor>& features, const std::optional<at::Tensor>& weight,
    const segment::PackedGrouping& packed, double negative_slope);

// The gradients of the five. Those of the last two are empty unless they are asked for.
std::vector<at::Tensor> launch_additive_scores_backward(
    const at::Tensor& sources, const at::Tensor& targets, const at::Tensor& att,
    const std::optional<at::Tensor>& features, const std::optional<at::Tensor>& weight,
    const at::Tensor& signs, const at::Tensor& grad, const segment::PackedGrouping& packed,
    double negative_slope, bool for_features);

// The sums and the signs. Without a weight, `features` is [E, width] in the dtype of `x`.
std::tuple<at::Tensor, at::Tensor> launch_relu_sum(const at::Tensor& x, const at::Tensor& features,
                                                   const std::optional<at::Tensor>& weight,
                                                   const segment::PackedGrouping& packed);

// The gradients of the three, likewise. Only that of the weight reads the features.
std::vector<at::Tensor> launch_relu_sum_backward(const at::Tensor& features,
                                                 const std::optional<at::Tensor>& weight,
                                                 const at::Tensor& signs, const at::Tensor& grad,
                                                 const segment::PackedGrouping& packed,
                                                 bool for_features);

}  // namespace offgrid::graph
