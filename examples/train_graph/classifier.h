// A network that classifies whole graphs or regresses on them, after Xu et al. (2019).
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <torch/nn/modules/container/sequential.h>

#include "offgrid/nn/scatter.h"

#include "train_graph/graphs.h"
#include "train_graph/layers.h"
#include "train_graph/node_norm.h"

namespace offgrid::examples {

struct ClassifierOptions {
  std::string model;
  int64_t layers;
  int64_t hidden;
  std::string pool;
};

// Pools the nodes after every layer, and classifies from all those summaries together.
class GraphClassifier : public torch::nn::Module {
 public:
  // Attributes and targets are standardised with the statistics of the `training` graphs alone.
  GraphClassifier(const ClassifierOptions& options, const GraphSet& set,
                  std::span<const int64_t> training);

  // Logits [graphs, classes], or float32 [graphs, targets] in the targets' own units. The graphs
  // already have the self loops that the layers need.
  at::Tensor forward(const Batch& batch);

  // Cross entropy, or the mean absolute error in units of each target's deviation.
  at::Tensor loss(const Batch& batch);

 private:
  at::Tensor input_mean_;
  at::Tensor input_scale_;
  at::Tensor target_mean_;  // undefined for classes, as is the next
  at::Tensor target_deviation_;
  std::vector<torch::nn::AnyModule> convs_;
  std::vector<NodeNorm*> norms_;  // inside convs_
  nn::ScatterPool pool_{nullptr};
  torch::nn::Sequential head_{nullptr};
};

}  // namespace offgrid::examples
