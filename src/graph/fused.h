// What the ops share that have a fused kernel on CUDA, and are made of other ops elsewhere.
#pragma once

#include <algorithm>

#include <ATen/ops/arange.h>

#include "core/launch.h"
#include "graph/adjacency.h"
#include "segment/primitives.h"

namespace offgrid::graph {

// A tracer sees only registered ops. Undefined tensors do not count.
inline bool suits_fused_kernels(at::TensorList tensors) {
  return std::ranges::all_of(tensors, [](const at::Tensor& tensor) {
    return !tensor.defined() || (tensor.is_cuda() && !core::is_traced(tensor) &&
                                 tensor.scalar_type() != at::kDouble && tensor.numel() > 0);
  });
}

// Checked, and safe to use on the current stream.
inline Adjacency graph_for(std::string_view op, const Adjacency& graph, const at::Tensor& x) {
  return Adjacency::unpack(op, graph.pack(), x);
}

// A row for each edge, from one of its ends. Those of spare edges are 0.
inline at::Tensor at_edges(const at::Tensor& nodes, const Incidence& side) {
  return segment::gather(nodes, side.by_offsets());
}

// bool [E].
inline at::Tensor is_spare(const Adjacency& graph) {
  const at::Tensor& indptr = graph.by_target.edges.indptr;
  return at::arange(graph.edges(), indptr.options()).ge(indptr.slice(0, -1));
}

}  // namespace offgrid::graph
