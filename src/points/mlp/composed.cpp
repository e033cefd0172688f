// The shared MLP a layer at a time: for what is not fused, and for second derivatives.
#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linear.h>

#include "points/mlp/problem.h"
#include "points/neighbours.h"

namespace offgrid::points::mlp {
namespace {

using at::Tensor;

Tensor first_preactivations(const Problem& problem) {
  const Tensor& weight = problem.layers.front().weight;
  const NeighbourLists lists{
      .op = problem.op,
      .index = problem.pool == Pool::kNone ? problem.source : problem.source.flatten(),
      .weight = problem.neighbour_weight};
  Tensor z;
  const auto add = [&](const Tensor& term) { z = z.defined() ? z + term : term; };
  if (problem.table.defined()) {
    add(gather(problem.table.narrow(1, 0, out_channels(problem.layers.front())), lists));
  }
  if (problem.direct.defined()) {
    Tensor inputs = gather(problem.direct, lists).unflatten_symint(0, problem.source.sym_sizes());
    if (problem.origins.defined()) {
      const Tensor origins =
          at::constant_pad_nd(problem.origins, {0, core::fixed_size(inputs, 2) - 3});
      inputs = (inputs - origins.unsqueeze(1)).masked_fill((problem.source < 0).unsqueeze(2), 0);
    }
    inputs = inputs.flatten(0, 1);
    z = z.defined() ? z.addmm_(inputs, weight.flatten(1).t())
                    : at::linear(inputs, weight.flatten(1));
  }
  if (problem.addend.defined()) {
    add(problem.addend.narrow(1, 0, out_channels(problem.layers.front())));
  }
  return z;
}

}  // namespace

Tensor run_composed(const Problem& problem) {
  std::vector<ops::MlpLayer> layers = problem.layers;
  layers.front().weight = Tensor();
  const Tensor z = first_preactivations(problem);
  const Tensor x =
      problem.pool == Pool::kNone ? z : z.unflatten_symint(0, problem.source.sym_sizes());
  return problem.as_result(run_dense_layers(problem.op, x, layers, problem.pool)).contiguous();
}

}  // namespace offgrid::points::mlp
