// The shared MLP in plain ops: for what the fused kernels do not cover, and for second derivatives.
#include <ATen/TensorOperators.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linear.h>

#include "points/mlp/problem.h"
#include "points/taps.h"

namespace offgrid::points::mlp {
namespace {

using at::Tensor;

Tensor first_products(const Problem& problem) {
  const Tensor& weight = problem.layers.front().weight;
  const Reads reads{
      .op = problem.op,
      .index = problem.pool == Pool::kNone ? problem.source : problem.source.flatten(),
      .weight = problem.tap_weight};
  Tensor products;
  const auto add = [&](const Tensor& term) {
    products = products.defined() ? products + term : term;
  };
  if (problem.direct.defined()) {
    Tensor inputs = collect(problem.direct, reads).unflatten(0, problem.source.sizes());
    if (problem.origins.defined()) {
      const Tensor origins = at::constant_pad_nd(problem.origins, {0, inputs.size(2) - 3});
      inputs = (inputs - origins.unsqueeze(1)).masked_fill((problem.source < 0).unsqueeze(2), 0);
    }
    add(at::linear(inputs.flatten(0, 1), weight));
  }
  if (problem.table.defined()) {
    add(collect(problem.table.narrow(1, 0, weight.size(0)), reads));
  }
  if (problem.addend.defined()) {
    add(problem.addend.narrow(1, 0, weight.size(0)));
  }
  return products;
}

}  // namespace

Tensor activate(const Tensor& products, const ops::MlpLayer& layer) {
  using Statistics = ops::MlpLayer::Statistics;
  if (layer.statistics != Statistics::kNone) {
    // The running statistics of 16-bit layers are still 16-bit here.
    const auto like_weight = [&](const Tensor& running) {
      return running.defined() ? running.to(layer.weight.scalar_type()) : running;
    };
    const Tensor mean = like_weight(layer.running_mean);
    const Tensor variance = like_weight(layer.running_var);
    const bool uses_batch = layer.statistics == Statistics::kBatch;
    const Tensor normalised =
        at::batch_norm(products, layer.gamma, layer.beta, mean, variance, uses_batch,
                       layer.momentum, layer.eps, /*cudnn_enabled=*/false);
    if (uses_batch && !mean.is_same(layer.running_mean)) {
      layer.running_mean.copy_(mean);
      layer.running_var.copy_(variance);
    }
    return normalised.relu_();
  }
  const Tensor scaled = layer.gamma.defined() ? products * layer.gamma : products;
  return (layer.beta.defined() ? scaled + layer.beta : scaled).relu();
}

Tensor run_composed(const Problem& problem) {
  Tensor rows = activate(first_products(problem), problem.layers.front());
  for (const ops::MlpLayer& layer : c10::ArrayRef(problem.layers).slice(1)) {
    rows = activate(at::linear(rows, layer.weight), layer);
  }
  if (problem.pool != Pool::kNone) {
    const Tensor groups = rows.unflatten(0, problem.source.sizes());
    rows = problem.pool == Pool::kMax ? std::get<0>(groups.max(1)) : groups.mean(1);
  }
  return problem.as_result(rows).contiguous();
}

}  // namespace offgrid::points::mlp
