// The differentiable kernels that the public graph ops are made of. Features are [nodes, H, C];
// weights and scores are [edges or nodes, H], in the dtype of the features' sums.
#pragma once

#include <string_view>
#include <tuple>

#include "graph/adjacency.h"

namespace offgrid::graph {

// `weight` may be undefined.
at::Tensor spmm(std::string_view op, const at::Tensor& x, const at::Tensor& weight,
                const Adjacency& graph, bool is_mean);

// [E, H]: the dot product of each edge's two ends.
at::Tensor sddmm(std::string_view op, const at::Tensor& sources, const at::Tensor& targets,
                 const Adjacency& graph);

// With constant weights, which are already in the order of each of the graph's two sides. They are
// [E] for an `x` of [M, ..], or [E, H] for one of [M, H, ..], in the dtype of its sums.
at::Tensor gather_sorted_sum(std::string_view op, const at::Tensor& x, const at::Tensor& by_target,
                             const at::Tensor& by_source, Adjacency graph);

// The values, and the number of each one's edge, in an integer as wide as the sums.
std::tuple<at::Tensor, at::Tensor> gather_extreme(std::string_view op, const at::Tensor& x,
                                                  const at::Tensor& weight, const Adjacency& graph,
                                                  bool is_min);

struct AttentionTerms {
  at::Tensor source;
  at::Tensor target;
  at::Tensor edge;    // may be undefined
  at::Tensor factor;  // likewise
  double negative_slope;
};

at::Tensor attend(std::string_view op, const at::Tensor& x, const AttentionTerms& terms,
                  const Adjacency& graph);

// Where [N] `degrees` are 0. A negative one is an error.
at::Tensor zero_degrees(std::string_view op, const at::Tensor& degrees);

}  // namespace offgrid::graph
