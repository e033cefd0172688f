// The graph layer that --model names.
#pragma once

#include <cstdint>
#include <string>

#include <torch/nn/modules/container/any.h>

#include "offgrid/nn/graph.h"

namespace offgrid::examples {

struct LayerOptions {
  std::string model;  // gcn, sage, gat or gin
  int64_t in_channels;
  int64_t out_channels;
  bool is_last = false;          // it gives logits, so gat has one head and gin no BatchNorm
  bool has_fixed_graph = false;  // so gcn normalises it only once
  bool adds_self_loops = true;   // for gcn and gat
  double attention_dropout = 0;
};

// Its forward takes features and an ops::GraphPlan.
torch::nn::AnyModule make_layer(const LayerOptions& options);

inline bool needs_self_loops(const std::string& model) { return model == "gcn" || model == "gat"; }

}  // namespace offgrid::examples
