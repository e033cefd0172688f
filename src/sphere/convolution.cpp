// The two DISCO layers as ops: checks, dtypes, memory formats and derivatives.
#include <optional>
#include <string_view>

#include <ATen/ops/einsum.h>
#include <ATen/ops/zeros_like.h>

#include "offgrid/ops/disco.h"

#include "core/checks.h"
#include "core/op.h"
#include "core/precision.h"
#include "core/saved.h"
#include "sphere/passes.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;

struct Convolution {
  std::string_view op;
  Direction direction;
  int64_t groups;
  at::ScalarType dtype;  // of the result
  at::MemoryFormat format;

  [[nodiscard]] Tensor by_group(const Tensor& tensor, int64_t dim = 1) const {
    return tensor.defined() ? tensor.unflatten(dim, {groups, tensor.size(dim) / groups}) : tensor;
  }
  [[nodiscard]] Layer layer(const Tensor& weight) const {
    return {.direction = direction, .weights = by_group(weight, 0)};
  }
};

// From differentiable ops, for a gradient of a gradient. They keep the K-fold planes whole.
core::variable_list composed_gradients(const Convolution& how, const Tensor& x,
                                       const Tensor& weight, const Tensor& grad) {
  const at::ScalarType dtype = core::sum_dtype(how.dtype);
  const Tensor expanded = how.by_group(
      contract(how.op, {.direction = how.direction.adjoint(), .expands = true}, grad.to(dtype)));
  return {
      at::einsum("gock,bgokhw->bgchw", {how.by_group(weight.to(dtype), 0), expanded}).flatten(1, 2),
      at::einsum("bgchw,bgokhw->gock", {how.by_group(x.to(dtype)), expanded}).flatten(0, 1)};
}

core::variable_list fused_gradients(const Convolution& how, const Tensor& x, const Tensor& weight,
                                    const Tensor& grad, bool for_x, bool for_weight) {
  if (grad.numel() == 0 || x.is_meta()) {
    return {at::zeros_like(x), at::zeros_like(weight)};
  }
  const Work work(how.op, x.device(), how.dtype);
  const Result grad_x(work, for_x ? x.sizes() : at::IntArrayRef{0}, x.scalar_type());
  const Tensor grad_weight = run_gradients(
      work, how.layer(weight), for_weight ? how.by_group(work.readable(x)) : Tensor(),
      how.by_group(work.readable(grad)), for_x ? how.by_group(grad_x.values) : Tensor());
  return {for_x ? grad_x.finish(how.format) : Tensor(),
          for_weight ? grad_weight.flatten(0, 1) : Tensor()};
}

struct Convolve : core::Function<Convolve> {
  static Tensor forward(core::AutogradContext* context, const Tensor& x, const Tensor& weight,
                        const std::optional<Tensor>& bias, const Convolution& how) {
    context->save_for_backward({x, weight});
    context->saved_data["has_bias"] = bias.has_value();
    core::Saved<Convolution>::put(context, how);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const at::AutoDispatchBelowADInplaceOrView plain_views;
    const Work work(how.op, x.device(), how.dtype);
    const Shape target = how.direction.target();
    const Result y(work, {x.size(0), weight.size(0), target.rows, target.columns}, how.dtype);
    if (y.values.numel() > 0 && !x.is_meta()) {
      run_layer(work, how.layer(weight), how.by_group(work.readable(x)), how.by_group(y.values),
                bias.has_value()
                    ? how.by_group(bias->to(core::sum_dtype(how.dtype)).contiguous(), 0)
                    : Tensor());
    }
    return y.finish(how.format);
  }

  static core::variable_list backward(core::AutogradContext* context,
                                      const core::variable_list& grads) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Convolution& how = core::Saved<Convolution>::get(context);
    const core::variable_list saved = context->get_saved_variables();
    core::variable_list result(2);
    if (at::GradMode::is_enabled()) {
      result = composed_gradients(how, saved[0], saved[1], grads[0]);
    } else if (context->needs_input_grad(0) || context->needs_input_grad(1)) {
      const at::AutoDispatchBelowADInplaceOrView plain_views;
      result = fused_gradients(how, saved[0], saved[1], grads[0], context->needs_input_grad(0),
                               context->needs_input_grad(1));
    }
    result.resize(4);
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)) {
      result[2] = grads[0].sum({0, 2, 3}, /*keepdim=*/false, core::sum_dtype(how.dtype));
    }
    return result;
  }
};

Tensor convolve(std::string_view op, const Direction& direction, const Tensor& x,
                const Tensor& weight, const Tensor& bias) {
  core::check_floating(op, "x", x);
  core::check_shape(op, "x", x, {-1, -1, direction.source().rows, direction.source().columns},
                    "[B, C, nlat, nlon]");
  const at::ScalarType dtype = core::autocast_dtype(x);
  const auto check_parameter = [&](std::string_view name, const Tensor& parameter,
                                   at::IntArrayRef sizes, std::string_view shape) {
    core::check_floating(op, name, parameter);
    core::check_shape(op, name, parameter, sizes, shape);
    core::check_same_device(op, name, parameter, "x", x);
    TORCH_CHECK(core::autocast_dtype(parameter) == dtype, op, ": ", name, " is ",
                parameter.scalar_type(), ", but x is ", x.scalar_type());
  };
  check_parameter("weight", weight, {-1, -1, direction.kernels()},
                  "[out_channels, in_channels / groups, K]");
  if (bias.defined()) {
    check_parameter("bias", bias, {weight.size(0)}, "[out_channels]");
  }
  const int64_t groups =
      weight.size(1) > 0 && x.size(1) % weight.size(1) == 0 ? x.size(1) / weight.size(1) : 0;
  TORCH_CHECK(groups > 0 && weight.size(0) % groups == 0, op, ": a weight of shape ",
              weight.sizes(), " does not divide the ", x.size(1),
              " channels of x, and its own, into equal groups");
  return Convolve::apply(x, weight, core::if_defined(bias),
                         Convolution{.op = op,
                                     .direction = direction,
                                     .groups = groups,
                                     .dtype = dtype,
                                     .format = x.suggest_memory_format()});
}

}  // namespace
}  // namespace offgrid::sphere

namespace offgrid::ops {

at::Tensor disco_conv(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                      const DiscoPlan& plan) {
  return sphere::convolve("disco_conv", {.filters = plan.filters(), .transposes = false}, x, weight,
                          bias);
}

at::Tensor disco_conv_transpose(const at::Tensor& x, const at::Tensor& weight,
                                const at::Tensor& bias, const DiscoPlan& plan) {
  return sphere::convolve("disco_conv_transpose", {.filters = plan.filters(), .transposes = true},
                          x, weight, bias);
}

}  // namespace offgrid::ops
