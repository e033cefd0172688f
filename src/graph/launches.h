// The graph kernels on tensors, with the checks that keep them in bounds. Shapes are those of
// primitives.h.
#pragma once

#include <optional>
#include <string_view>
#include <tuple>

#include "segment/grouping.h"

namespace offgrid::graph {

using OptionalTensor = std::optional<at::Tensor>;
using PackedGraph = segment::PackedGrouping;

// With `owners`, shaped like x, an edge reads only the elements that name it.
at::Tensor launch_sum(const at::Tensor& x, const OptionalTensor& weight, const PackedGraph& graph,
                      bool is_mean, const OptionalTensor& owners, std::string_view op);

std::tuple<at::Tensor, at::Tensor> launch_extreme(const at::Tensor& x, const OptionalTensor& weight,
                                                  const PackedGraph& graph, bool is_min,
                                                  std::string_view op);

// [E, H]: each edge's source . its target. `owners` is shaped like `targets`.
at::Tensor launch_sddmm(const at::Tensor& sources, const at::Tensor& targets,
                        const PackedGraph& graph, const OptionalTensor& owners,
                        std::string_view op);

// The result, and the log-sum-exp of each target's scores.
std::tuple<at::Tensor, at::Tensor> launch_attention(
    const at::Tensor& x, const at::Tensor& source_score, const at::Tensor& target_score,
    const OptionalTensor& edge_score, const OptionalTensor& factor, const PackedGraph& graph,
    double negative_slope, std::string_view op);

// For each edge, the gradient of its score's terms, and its weight in the result. `delta` is the
// result . `grad`.
std::tuple<at::Tensor, at::Tensor> launch_attention_backward(
    const at::Tensor& x, const at::Tensor& source_score, const at::Tensor& target_score,
    const OptionalTensor& edge_score, const OptionalTensor& factor, const at::Tensor& lse,
    const at::Tensor& delta, const at::Tensor& grad, const PackedGraph& graph,
    double negative_slope, std::string_view op);

// Refuses negative degrees, and says which are 0.
at::Tensor launch_degree_check(const at::Tensor& degrees, std::string_view op);

}  // namespace offgrid::graph
