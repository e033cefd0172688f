// Checks that the public graph ops share.
#pragma once

#include <string_view>

#include "offgrid/ops/graph.h"

#include "core/checks.h"
#include "core/precision.h"

namespace offgrid::graph {

// A floating tensor of these sizes, in the dtype of x's sums.
inline at::Tensor in_sum_dtype(std::string_view op, std::string_view name, const at::Tensor& tensor,
                               core::SizesRef sizes, std::string_view shape, const at::Tensor& x) {
  core::check_floating(op, name, tensor);
  core::check_shape(op, name, tensor, sizes, shape);
  core::check_same_device(op, name, tensor, "x", x);
  return tensor.to(core::sum_dtype(x.scalar_type()));
}

// For [M, H, C] and [N, H, C] of one dtype.
inline ops::GraphPlan plan_between_heads(std::string_view op, const at::Tensor& x_src,
                                         const at::Tensor& x_dst, const ops::Edges& edges,
                                         std::string_view sources = "x_src",
                                         std::string_view targets = "x_dst") {
  core::check_floating(op, sources, x_src);
  core::check_shape(op, sources, x_src, {-1, -1, -1}, "[M, H, C]");
  core::check_shape(op, targets, x_dst, {-1, x_src.sym_size(1), x_src.sym_size(2)}, "[N, H, C]");
  core::check_like(op, targets, x_dst, x_dst.sym_sizes(), sources, x_src);
  return edges.plan(op, x_src.sym_size(0), x_dst.sym_size(0));
}

}  // namespace offgrid::graph
