// The shared MLP a layer at a time: for what is not fused, and for second derivatives.
#include <array>

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linear.h>

#include "core/launch.h"
#include "core/op.h"
#include "points/mlp/first_rows.h"
#include "points/mlp/problem.h"
#include "points/neighbours.h"

namespace offgrid::points::mlp {
namespace {

using at::Tensor;

// A product with three terms would take libtorch two more passes over the rows.
struct FirstRows : core::Function<FirstRows> {
  static bool takes(const Tensor& table, const Tensor& offsets, const Tensor& weight) {
    return table.is_cuda() && !core::is_traced(table) && !core::is_traced(offsets) &&
           !core::is_traced(weight) && table.scalar_type() == at::kFloat && table.is_contiguous() &&
           core::vector_aligned(table) && table.size(1) % 4 == 0 && offsets.size(1) == 3;
  }

  static Tensor forward(core::AutogradContext* context, const Tensor& table, const Tensor& offsets,
                        const Tensor& weight, const Tensor& source, std::string_view op) {
    core::Launch launch(op, table.device());
    Tensor z = core::allocate({source.size(0), table.size(1)}, at::kFloat, table.device());
    const std::array dense{source.contiguous(), offsets.contiguous(),
                           weight.t().clone(at::MemoryFormat::Contiguous)};
    launch.on_cuda(FirstRowsParams{z.size(0), static_cast<int>(z.size(1)),
                                   dense[0].const_data_ptr<int>(), table.const_data_ptr<float>(),
                                   dense[1].const_data_ptr<float>(),
                                   dense[2].const_data_ptr<float>(), core::output_as<float>(z)});
    context->save_for_backward({offsets, weight, source});
    context->saved_data["points"] = table.size(0);
    return z;
  }

  static core::variable_list backward(core::AutogradContext* context,
                                      const core::variable_list& grads) {
    const core::variable_list saved = context->get_saved_variables();
    core::variable_list gradients(5);
    if (context->needs_input_grad(0)) {
      gradients[0] = scatter_add(grads[0], {.op = "grouped_mlp", .index = saved[2]},
                                 {context->saved_data["points"].toInt(), grads[0].size(1)});
    }
    if (context->needs_input_grad(1)) {
      gradients[1] = grads[0].mm(saved[1]);
    }
    if (context->needs_input_grad(2)) {
      // With a fourth column, cuBLAS has aligned rows.
      gradients[2] = grads[0].t().mm(at::constant_pad_nd(saved[0], {0, 1})).narrow(1, 0, 3);
    }
    return gradients;
  }
};

Tensor direct_inputs(const Problem& problem, const NeighbourLists& lists) {
  Tensor inputs = gather(problem.direct, lists).unflatten_symint(0, problem.source.sym_sizes());
  if (problem.origins.defined()) {
    const Tensor origins =
        at::constant_pad_nd(problem.origins, {0, core::fixed_size(inputs, 2) - 3});
    inputs = (inputs - origins.unsqueeze(1)).masked_fill((problem.source < 0).unsqueeze(2), 0);
  }
  return inputs.flatten(0, 1);
}

Tensor first_preactivations(const Problem& problem) {
  const Tensor weight = problem.layers.front().weight.flatten(1);
  const NeighbourLists lists{
      .op = problem.op,
      .index = problem.pool == Pool::kNone ? problem.source : problem.source.flatten(),
      .weight = problem.neighbour_weight};
  const Tensor inputs = problem.direct.defined() ? direct_inputs(problem, lists) : Tensor();
  Tensor z;
  if (problem.table.defined()) {
    const Tensor table = problem.table.narrow(1, 0, out_channels(problem.layers.front()));
    if (inputs.defined() && FirstRows::takes(table, inputs, weight)) {
      return FirstRows::apply(table, inputs, weight, lists.index, problem.op);
    }
    z = gather(table, lists);
  }
  if (inputs.defined()) {
    z = z.defined() ? z.addmm_(inputs, weight.t()) : at::linear(inputs, weight);
  }
  if (problem.addend.defined()) {
    z = z + problem.addend.narrow(1, 0, out_channels(problem.layers.front()));
  }
  return z;
}

}  // namespace

Tensor run_composed(const Problem& problem, decltype(&run_dense_layers) run_layers) {
  std::vector<ops::MlpLayer> layers = problem.layers;
  layers.front().weight = Tensor();
  const Tensor z = first_preactivations(problem);
  const Tensor x =
      problem.pool == Pool::kNone ? z : z.unflatten_symint(0, problem.source.sym_sizes());
  return problem.as_result(run_layers(problem.op, x, layers, problem.pool)).contiguous();
}

}  // namespace offgrid::points::mlp
