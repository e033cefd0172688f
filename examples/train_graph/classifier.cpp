#include "train_graph/classifier.h"

#include <torch/nn/modules.h>

namespace offgrid::examples {

using torch::nn::Linear;
using torch::nn::ReLU;
using torch::nn::Sequential;

GraphClassifier::GraphClassifier(const ClassifierOptions& options, const GraphSet& set,
                                 std::span<const int64_t> training) {
  const at::Tensor features = join(set, training, at::kCPU).graphs.x;
  const int64_t channels = features.size(1);
  input_mean_ = register_buffer("input_mean", at::zeros({channels}));
  input_scale_ = register_buffer("input_scale", at::ones({channels}));
  if (set.attributes > 0) {
    const auto attributes = [&](const at::Tensor& all) { return all.slice(-1, -set.attributes); };
    const auto [deviation, mean] = at::std_mean(attributes(features), 0, /*unbiased=*/false);
    attributes(input_mean_).copy_(mean);
    attributes(input_scale_).copy_(at::where(deviation > 0, deviation.reciprocal(), 1));
  }
  const bool regresses = set.targets > 0;
  if (regresses) {
    const auto [deviation, mean] = at::std_mean(labels_of(set, training), 0, /*unbiased=*/false);
    target_mean_ = register_buffer("target_mean", mean);
    target_deviation_ = register_buffer("target_deviation", at::where(deviation > 0, deviation, 1));
  }

  const int64_t hidden = options.hidden;
  auto convs = register_module("convs", torch::nn::ModuleList());
  for (int64_t layer = 0; layer < options.layers; ++layer) {
    convs_.push_back(make_layer({.model = options.model,
                                 .in_channels = layer == 0 ? channels : hidden,
                                 .out_channels = hidden,
                                 .adds_self_loops = false}));
    convs->push_back(convs_.back().ptr());
  }
  for (const auto& module : convs->modules()) {
    if (auto* norm = module->as<NodeNorm>()) {
      norms_.push_back(norm);
    }
  }
  pool_ = register_module("pool", nn::ScatterPool(options.pool));
  // Dropout's noise would bias a regression.
  head_ = register_module(
      "head", Sequential(Linear(options.layers * hidden, hidden), ReLU(),
                         torch::nn::Dropout(regresses ? 0 : 0.5),
                         Linear(hidden, regresses ? set.targets : std::ssize(set.class_labels))));
}

at::Tensor GraphClassifier::forward(const Batch& batch) {
  const auto graphs = ops::Groups::from_indptr(batch.graphs.indptr);
  at::Tensor x = (batch.graphs.x - input_mean_) * input_scale_;
  const auto plan = ops::GraphPlan::enqueue(batch.graphs.edge_index, x.size(0), x.size(0));
  at::Tensor is_node;
  if (batch.is_padded && !norms_.empty()) {
    const at::Tensor& indptr = batch.graphs.indptr;
    is_node = (at::arange(x.size(0), indptr.options()) < indptr[-1]).to(at::kFloat).unsqueeze(1);
  }
  for (NodeNorm* norm : norms_) {
    norm->is_node = is_node;
  }
  std::vector<at::Tensor> summaries;
  for (torch::nn::AnyModule& conv : convs_) {
    x = conv.forward(x, plan).relu();
    summaries.push_back(pool_(x, graphs));
  }
  const at::Tensor output = head_->forward(at::cat(summaries, 1));
  return target_mean_.defined() ? target_mean_ + target_deviation_ * output.to(at::kFloat) : output;
}

at::Tensor GraphClassifier::loss(const Batch& batch) {
  const at::Tensor output = forward(batch).to(at::kFloat);
  return target_mean_.defined() ? ((output - batch.labels).abs() / target_deviation_).mean()
                                : at::cross_entropy_loss(output, batch.labels);
}

}  // namespace offgrid::examples
