// One layer on stored rows. On CUDA it is a single autograd node with two kernels of our own, since
// the small layers at the end of a network otherwise spend their time on the host.
#include <algorithm>
#include <array>
#include <tuple>

#include <ATen/TensorOperators.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/linear.h>

#include "core/checks.h"
#include "core/launch.h"
#include "core/op.h"
#include "points/mlp/problem.h"

namespace offgrid::points::mlp {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;
using ops::MlpLayer;
using OptionalTensor = std::optional<Tensor>;

Tensor products_of(const Tensor& x, const Tensor& weight) {
  return weight.defined() ? at::linear(x, weight.flatten(1)) : x;
}

Tensor in_plain_ops(const Tensor& x, const MlpLayer& layer) {
  const Tensor products = products_of(x, layer.weight);
  if (layer.statistics != MlpLayer::Statistics::kNone) {
    return at::batch_norm(products, layer.gamma, layer.beta, layer.running_mean, layer.running_var,
                          layer.statistics == MlpLayer::Statistics::kBatch, layer.momentum,
                          layer.eps, /*cudnn_enabled=*/false)
        .relu_();
  }
  const Tensor scaled = layer.gamma.defined() ? products * layer.gamma : products;
  return (layer.beta.defined() ? scaled + layer.beta : scaled).relu();
}

ActivateParams describe(const Tensor& products, const MlpLayer& layer, const Tensor& norms,
                        const Tensor& out) {
  ActivateParams params{.layer = describe_layer(layer),
                        .rows = products.size(0),
                        .dtype = core::kernel_dtype(products.scalar_type()),
                        .products = core::input_data(products),
                        .norms = core::output_as<Norms<float>>(norms),
                        .out = core::output_data(out)};
  params.layer.out = static_cast<int>(products.size(1));
  return params;
}

struct DenseLayer : core::Function<DenseLayer> {
  // The optional tensors are the layer's own, for autograd to see.
  static Tensor forward(AutogradContext* context, const Tensor& x, const OptionalTensor& /*weight*/,
                        const OptionalTensor& /*gamma*/, const OptionalTensor& /*beta*/,
                        const MlpLayer& layer, std::string_view op) {
    const Tensor products = products_of(x, layer.weight).contiguous();
    const Tensor norms = core::allocate({products.size(1), kNorms}, at::kFloat, x.device());
    Tensor y = core::allocate(products.sizes(), products.scalar_type(), x.device());
    core::Launch(op, x.device()).on_cuda(describe(products, layer, norms, y));
    const MlpLayer read = without_updates(layer);
    context->save_for_backward({x, layer.weight, layer.gamma, layer.beta, read.running_mean,
                                read.running_var, products, norms});
    context->saved_data["layer"] =
        std::tuple(op, static_cast<int64_t>(layer.statistics), layer.eps);
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const auto& settings = context->saved_data["layer"].toTupleRef().elements();
    MlpLayer layer{.weight = saved[1],
                   .gamma = saved[2],
                   .beta = saved[3],
                   .statistics = static_cast<MlpLayer::Statistics>(settings[1].toInt()),
                   .running_mean = saved[4],
                   .running_var = saved[5],
                   .eps = settings[2].toDouble()};
    Tensor x = saved[0];
    const Tensor& products = saved[6];
    variable_list results(4);
    if (at::GradMode::is_enabled()) {
      results = differentiate_again(
          {&x, &layer.weight, &layer.gamma, &layer.beta}, [&] { return in_plain_ops(x, layer); },
          grads[0]);
    } else {
      const Tensor gradient = grads[0].contiguous();
      const Tensor of_products =
          core::allocate(products.sizes(), products.scalar_type(), x.device());
      const Tensor of_gamma = core::allocate({products.size(1)}, at::kFloat, x.device());
      const Tensor of_beta = core::allocate({products.size(1)}, at::kFloat, x.device());
      ActivateParams params = describe(products, layer, saved[7], of_products);
      params.gradient = core::input_data(gradient);
      params.of_gamma = core::output_as<float>(of_gamma);
      params.of_beta = core::output_as<float>(of_beta);
      core::Launch(settings[0].toStringView(), x.device()).on_cuda(params);

      // Autocast may have made the products narrower than their factors.
      const auto factor = [&](const Tensor& tensor) {
        return cast(tensor, products.scalar_type());
      };
      if (wants_gradient(x)) {
        results[0] =
            layer.weight.defined() ? of_products.mm(factor(layer.weight).flatten(1)) : of_products;
      }
      if (wants_gradient(layer.weight)) {
        results[1] = of_products.t().mm(factor(x)).view_as(layer.weight);
      }
      results[2] = wants_gradient(layer.gamma) ? of_gamma : Tensor();
      results[3] = wants_gradient(layer.beta) ? of_beta : Tensor();
    }
    results.resize(6);
    return results;
  }
};

}  // namespace

Tensor run_dense_layer(std::string_view op, const Tensor& x, const MlpLayer& layer) {
  const auto suits = [](const Tensor& vector) {
    return !vector.defined() || (vector.scalar_type() == at::kFloat && vector.is_contiguous());
  };
  if (!x.is_cuda() || x.numel() == 0 || x.scalar_type() == at::kDouble ||
      !std::ranges::all_of(
          std::array{layer.gamma, layer.beta, layer.running_mean, layer.running_var}, suits)) {
    return in_plain_ops(x, layer);
  }
  return DenseLayer::apply(x, core::if_defined(layer.weight), core::if_defined(layer.gamma),
                           core::if_defined(layer.beta), layer, op);
}

}  // namespace offgrid::points::mlp
