// The two DISCO layers as ops: checks, dtypes, memory formats and derivatives.
#include "sphere/convolution.h"

#include <ATen/ops/einsum.h>
#include <ATen/ops/zeros_like.h>

#include "offgrid/ops/disco.h"

#include "core/checks.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;

// Splits an axis of channels into (groups, channels).
class ByGroup {
 public:
  ByGroup(const Tensor& x, const Tensor& weight) : groups_(x.size(1) / weight.size(1)) {}

  Tensor operator()(const Tensor& tensor, int64_t dim = 1) const {
    return tensor.unflatten(dim, {groups_, tensor.size(dim) / groups_});
  }

 private:
  int64_t groups_;
};

Tensor convolve(std::string_view op, const Direction& direction, const Tensor& x,
                const Tensor& weight, const Tensor& bias) {
  core::check_shape(op, "x", x, {-1, -1, direction.source().rows, direction.source().columns},
                    "[B, C, nlat, nlon]");
  return Convolve<Convolution>::apply(
      x, weight, core::if_defined(bias),
      Convolution{.op = op,
                  .direction = direction,
                  .dtype = check_convolution(op, direction.kernels(), x, weight, bias),
                  .format = x.suggest_memory_format()});
}

}  // namespace

at::ScalarType check_convolution(std::string_view op, int64_t kernels, const Tensor& x,
                                 const Tensor& weight, const Tensor& bias) {
  core::check_floating(op, "x", x);
  core::check_shape(op, "x", x, {-1, -1, -1, -1}, "[B, C, nlat, nlon]");
  const at::ScalarType dtype = core::autocast_dtype(x);
  const auto check_parameter = [&](std::string_view name, const Tensor& parameter,
                                   core::SizesRef sizes, std::string_view shape) {
    core::check_floating(op, name, parameter);
    core::check_shape(op, name, parameter, sizes, shape);
    core::check_same_device(op, name, parameter, "x", x);
    TORCH_CHECK(core::autocast_dtype(parameter) == dtype, op, ": ", name, " is ",
                parameter.scalar_type(), ", but x is ", x.scalar_type());
  };
  check_parameter("weight", weight, {-1, -1, kernels}, "[out_channels, in_channels / groups, K]");
  if (bias.defined()) {
    check_parameter("bias", bias, {weight.sym_size(0)}, "[out_channels]");
  }
  const int64_t channels = core::fixed_size(x, 1);
  const int64_t per_group = core::fixed_size(weight, 1);
  const int64_t groups = per_group > 0 && channels % per_group == 0 ? channels / per_group : 0;
  TORCH_CHECK(groups > 0 && core::fixed_size(weight, 0) % groups == 0, op, ": a weight of shape ",
              weight.sym_sizes(), " does not divide the ", channels,
              " channels of x, and its own, into equal groups");
  return dtype;
}

Tensor Convolution::forward(const Tensor& x, const Tensor& weight,
                            const std::optional<Tensor>& bias) const {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::AutoDispatchBelowADInplaceOrView plain_views;
  const Work work(op, x.device(), dtype);
  const Shape target = direction.target();
  const Result y(work, {x.size(0), weight.size(0), target.rows, target.columns}, dtype);
  if (core::has_values(y.values)) {
    const ByGroup by_group(x, weight);
    run_layer(
        work, {.direction = direction, .weights = by_group(weight, 0)}, by_group(work.readable(x)),
        by_group(y.values),
        bias.has_value() ? by_group(bias->to(core::sum_dtype(dtype)).contiguous(), 0) : Tensor());
  }
  return y.finish(format);
}

core::variable_list Convolution::gradients(const Tensor& x, const Tensor& weight,
                                           const Tensor& grad, bool for_x, bool for_weight) const {
  if (!core::has_values(grad)) {
    return {at::zeros_like(x, x.options(), format), at::zeros_like(weight)};
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::AutoDispatchBelowADInplaceOrView plain_views;
  const Work work(op, x.device(), dtype);
  const ByGroup by_group(x, weight);
  const Result grad_x(work, for_x ? x.sym_sizes() : core::SizesRef({SymInt(0)}), x.scalar_type());
  const Tensor grad_weight =
      run_gradients(work, {.direction = direction, .weights = by_group(weight, 0)},
                    for_weight ? by_group(work.readable(x)) : Tensor(),
                    by_group(work.readable(grad)), for_x ? by_group(grad_x.values) : Tensor());
  return {for_x ? grad_x.finish(format) : Tensor(),
          for_weight ? grad_weight.flatten(0, 1) : Tensor()};
}

core::variable_list Convolution::composed_gradients(const Tensor& x, const Tensor& weight,
                                                    const Tensor& grad) const {
  const at::ScalarType wide = core::sum_dtype(dtype);
  const ByGroup by_group(x, weight);
  const Tensor expanded =
      by_group(contract(op, {.direction = direction.adjoint(), .expands = true}, grad.to(wide)));
  return {at::einsum("gock,bgokhw->bgchw", {by_group(weight.to(wide), 0), expanded}).flatten(1, 2),
          at::einsum("bgchw,bgokhw->gock", {by_group(x.to(wide)), expanded}).flatten(0, 1)};
}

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
