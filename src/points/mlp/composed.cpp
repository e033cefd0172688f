// The shared MLP a layer at a time: for what is not fused, and for second derivatives.
#include <ATen/TensorOperators.h>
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
    add(at::linear(inputs.flatten(0, 1), weight.flatten(1)));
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

Tensor run_composed(const Problem& problem) {
  ops::MlpLayer first = problem.layers.front();
  first.weight = Tensor();
  Tensor rows = run_dense_layer(problem.op, first_products(problem), first);
  for (const ops::MlpLayer& layer : c10::ArrayRef(problem.layers).slice(1)) {
    rows = run_dense_layer(problem.op, rows, layer);
  }
  if (problem.pool != Pool::kNone) {
    const Tensor groups = rows.unflatten(0, problem.source.sizes());
    rows = problem.pool == Pool::kMax ? std::get<0>(groups.max(1)) : groups.mean(1);
  }
  return problem.as_result(rows).contiguous();
}

}  // namespace offgrid::points::mlp
