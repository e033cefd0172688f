// One call of an MLP that ends in LayerNorm, as its two paths take it.
#pragma once

#include <optional>
#include <string_view>

#include "offgrid/ops/messages.h"

#include "graph/adjacency.h"

namespace offgrid::graph {

// Its operands have been checked.
struct MlpCall {
  std::string_view op;
  at::Tensor x;
  ops::NormedMlp mlp;
  at::Tensor sources;  // without a graph, the addend, which may be undefined
  at::Tensor targets;
  std::optional<Adjacency> graph;
};

// On libtorch's matrix products.
at::Tensor run_by_layer(const MlpCall& call);

bool can_fuse(const MlpCall& call);
at::Tensor run_fused(const MlpCall& call);

}  // namespace offgrid::graph
