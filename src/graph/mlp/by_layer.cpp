// The MLP a layer at a time: for what is not fused, and for second derivatives.
#include <ATen/ATen.h>

#include "core/op.h"
#include "core/precision.h"
#include "graph/fused.h"
#include "graph/mlp/call.h"
#include "graph/mlp/kernels.h"
#include "graph/pack_launches.h"

namespace offgrid::graph {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;

// Its backward pass is libtorch's, which is differentiable.
struct AddNorm : core::Function<AddNorm> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                        const Tensor& bias, const std::optional<Tensor>& residual, double eps,
                        std::string_view op) {
    core::Launch launch(op, x.device());
    Tensor y = core::allocate(x.sym_sizes(), x.scalar_type(), x.device());
    const Tensor means = core::allocate({x.size(0), 1}, at::kFloat, x.device());
    const Tensor factors = core::allocate({x.size(0), 1}, at::kFloat, x.device());
    launch.on_cuda(AddNormParams{
        core::kernel_dtype(x.scalar_type()), x.size(0), x.size(1), static_cast<float>(eps),
        core::input_data(x), core::input_data(weight), core::input_data(bias),
        core::input_data(residual.value_or(Tensor())), core::output_data(y),
        core::output_as<float>(means), core::output_as<float>(factors)});
    context->save_for_backward({x, weight, bias, means, factors});
    context->saved_data["adds"] = residual.has_value();
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const auto [of_x, of_weight, of_bias] = at::native_layer_norm_backward(
        grads[0].contiguous(), saved[0], {saved[0].size(1)}, saved[3], saved[4], saved[1], saved[2],
        {context->needs_input_grad(0), context->needs_input_grad(1), context->needs_input_grad(2)});
    return {of_x,     of_weight,
            of_bias,  context->saved_data["adds"].toBool() ? grads[0] : Tensor(),
            Tensor(), Tensor()};
  }
};

// On the CPU, libtorch adds up the gradients of the weight and bias in the rows' dtype. In 16 bits,
// that loses much of a sum over thousands of rows.
Tensor plain_layer_norm(const Tensor& z, const ops::NormedMlp& mlp) {
  const auto wide = [](const Tensor& tensor) {
    return tensor.is_cpu() ? tensor.to(core::sum_dtype(tensor.scalar_type())) : tensor;
  };
  const Tensor y = at::layer_norm_symint(wide(z), {z.sym_size(1)}, wide(mlp.norm_weight),
                                         wide(mlp.norm_bias), mlp.eps);
  return z.is_cpu() ? y.to(z.scalar_type()) : y;
}

Tensor normed(const MlpCall& call, const Tensor& z) {
  const ops::NormedMlp& mlp = call.mlp;
  const Tensor residual = mlp.adds_input ? call.x : Tensor();
  if (!suits_fused_kernels({z, mlp.norm_weight, mlp.norm_bias}) || z.size(1) % kPackLanes != 0) {
    const Tensor y = plain_layer_norm(z, mlp);
    return residual.defined() ? y + residual : y;
  }
  const at::ScalarType dtype =
      at::autocast::is_autocast_enabled(at::kCUDA) ? at::kFloat : z.scalar_type();
  const auto ready = [&](const Tensor& tensor) {
    return tensor.defined() ? aligned_rows(tensor.to(dtype)) : tensor;
  };
  return AddNorm::apply(ready(z), ready(mlp.norm_weight), ready(mlp.norm_bias),
                        core::if_defined(ready(residual)), mlp.eps, call.op);
}

}  // namespace

Tensor run_by_layer(const MlpCall& call) {
  const ops::NormedMlp& mlp = call.mlp;
  Tensor z = at::linear(call.x, mlp.weights[0], mlp.biases[0]);
  if (call.graph.has_value()) {
    z = ops::add_edge_ends(z, call.sources.to(z.scalar_type()), call.targets.to(z.scalar_type()),
                           ops::GraphPlan(*call.graph));
  } else if (call.sources.defined()) {
    z = z.add_(call.sources);
  }
  for (size_t i = 1; i < mlp.weights.size(); ++i) {
    z = at::linear(mlp.activation == "silu" ? at::silu(z) : z.relu_(), mlp.weights[i],
                   mlp.biases[i]);
  }
  return normed(call, z);
}

}  // namespace offgrid::graph
