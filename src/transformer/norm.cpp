// RMSNorm, with or without the residual's addition before it.
#include <cmath>

#include <ATen/ops/zeros_like.h>

#include "offgrid/ops/transformer.h"

#include "core/checks.h"
#include "core/once_differentiable.h"
#include "core/operands.h"
#include "core/precision.h"
#include "transformer/norm_kernels.h"

namespace offgrid::transformer {
namespace {

using at::Tensor;
using core::array_of;
using core::AutogradContext;
using core::variable_list;
using OptionalTensor = std::optional<Tensor>;

// Like `x` if it is wanted, else empty.
Tensor allocate_if(bool is_wanted, const Tensor& x, at::ScalarType dtype) {
  return is_wanted ? core::allocate(x.sym_sizes(), dtype, x.device())
                   : core::allocate({0}, dtype, x.device());
}

// y, the sum if there is a residual, and the rows' factors.
std::tuple<Tensor, Tensor, Tensor> norm_forward(const Tensor& x, const OptionalTensor& residual,
                                                const Tensor& weight, double eps, int64_t y_dtype,
                                                std::string_view op) {
  core::Launch launch(op, x.device());
  const at::ScalarType dtype =
      at::promote_types(x.scalar_type(), residual.value_or(x).scalar_type());
  const Tensor y = allocate_if(true, x, core::numbered_dtype(y_dtype));
  const Tensor sum = allocate_if(residual.has_value(), x, dtype);
  const Tensor factors =
      core::allocate(x.sym_sizes().slice(0, x.dim() - 1), core::sum_dtype(dtype), x.device());
  if (core::has_values(x)) {
    const std::array in{x.contiguous(), core::dense(residual), weight.contiguous()};
    const int64_t width = x.size(-1);
    const DType type = core::kernel_dtype(dtype);
    launch(Launchable<NormForward>{
        type,
        lanes_for(type, width % kWideLanes == 0 && core::vector_aligned(in)),
        factors.numel(),
        width,
        {width, eps, array_of(in[0]), array_of(in[1]), array_of(in[2]), array_of(y), array_of(sum),
         core::output_data(factors)}});
  }
  return {y, sum, factors};
}

// The gradient of the sum, the same in `other_dtype` if that differs, and the weight's in parts.
std::tuple<Tensor, Tensor, Tensor> norm_backward(const Tensor& dy, const OptionalTensor& dsum,
                                                 const Tensor& sum, const Tensor& weight,
                                                 const Tensor& factors, int64_t other_dtype,
                                                 bool for_weight, std::string_view op) {
  core::Launch launch(op, sum.device());
  const Tensor ds = allocate_if(true, sum, sum.scalar_type());
  const at::ScalarType other = core::numbered_dtype(other_dtype);
  const Tensor other_ds = allocate_if(other != sum.scalar_type(), sum, other);
  const Tensor parts = core::allocate(
      {for_weight ? core::ceil_div(factors.sym_numel(), NormWeightGradient::kRows) : 0,
       weight.sym_size(0)},
      factors.scalar_type(), sum.device());
  if (core::has_values(sum)) {
    const std::array in{dy.contiguous(), core::dense(dsum), sum.contiguous(), weight.contiguous()};
    const Tensor of_rows = factors.contiguous();
    const int64_t width = sum.size(-1);
    const DType type = core::kernel_dtype(sum.scalar_type());
    const int lanes = lanes_for(type, width % kWideLanes == 0 && core::vector_aligned(in));
    launch(Launchable<NormBackward>{type,
                                    lanes,
                                    factors.numel(),
                                    width,
                                    {width,
                                     array_of(in[0]),
                                     array_of(in[1]),
                                     array_of(in[2]),
                                     array_of(in[3]),
                                     core::input_data(of_rows),
                                     {array_of(ds), array_of(other_ds)}}});
    launch(Launchable<NormWeightGradient>{
        type,
        lanes,
        parts.numel() / lanes,
        int64_t{lanes} * NormWeightGradient::kRows,
        {factors.numel(), width, array_of(in[0]), core::input_data(in[2]),
         core::input_data(of_rows), core::output_data(parts)}});
  }
  return {ds, other_ds, parts};
}

struct Norm : core::Function<Norm> {
  // `x` has the narrower dtype, if it differs from that of `residual`.
  static variable_list forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                               const OptionalTensor& residual, double eps, at::ScalarType y_dtype,
                               std::string_view op) {
    const auto [y, sum, factors] =
        core::below<norm_forward>(x, residual, weight, eps, core::dtype_number(y_dtype), op);
    context->save_for_backward({residual.has_value() ? sum : x, weight, factors});
    context->saved_data["x"] = x.scalar_type();
    context->saved_data["y"] = y_dtype;
    context->saved_data["adds"] = residual.has_value();
    context->set_materialize_grads(false);
    return {y, sum};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& sum = saved[0];
    const bool adds = context->saved_data["adds"].toBool();
    const std::string_view op = adds ? "add_rms_norm" : "rms_norm";
    variable_list results = core::once_differentiable(op, {sum, saved[1], grads[0], grads[1]}, [&] {
      const at::ScalarType x_dtype = context->saved_data["x"].toScalarType();
      const bool for_weight = context->needs_input_grad(1);
      const auto [ds, other_ds, parts] = core::below<norm_backward>(
          grads[0].defined() ? grads[0]
                             : at::zeros_like(sum, context->saved_data["y"].toScalarType()),
          adds ? core::if_defined(grads[1]) : std::nullopt, sum, saved[1], saved[2],
          core::dtype_number(x_dtype), for_weight, op);
      return variable_list{x_dtype == sum.scalar_type() ? ds : other_ds,
                           for_weight ? parts.sum(0) : Tensor(), adds ? ds : Tensor()};
    });
    results.resize(6);
    return results;
  }
};

variable_list checked_norm(std::string_view op, Tensor x, const Tensor& residual, Tensor weight,
                           double eps) {
  core::check_floating(op, "x", x);
  TORCH_CHECK(x.dim() >= 1, op, ": x must have an axis of features, but is a scalar");
  core::check_floating(op, "weight", weight);
  core::check_shape(op, "weight", weight, {x.sym_size(-1)}, "[features]");
  core::check_same_device(op, "weight", weight, "x", x);
  TORCH_CHECK(eps >= 0 && std::isfinite(eps), op, ": eps must be finite and not negative, but is ",
              eps);
  at::ScalarType dtype = x.scalar_type();
  if (residual.defined()) {
    core::check_shape(op, "residual", residual, x.sym_sizes(), "like x");
    core::check_same_device(op, "residual", residual, "x", x);
    dtype = at::promote_types(dtype, residual.scalar_type());
  }
  const at::ScalarType widest = at::promote_types(dtype, weight.scalar_type());
  // The kernels mix float64 with no other dtype.
  if (widest == at::kDouble) {
    dtype = widest;
    x = x.to(widest);
    weight = weight.to(widest);
  }
  const bool is_autocast =
      widest != at::kDouble && !x.is_meta() && at::autocast::is_autocast_enabled(x.device().type());
  return Norm::apply(x, weight,
                     residual.defined() ? OptionalTensor(residual.to(dtype)) : std::nullopt, eps,
                     is_autocast ? core::autocast_dtype(x) : widest, op);
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<norm_forward>(library,
                             "_rms_norm(Tensor x, Tensor? residual, Tensor weight, float eps, "
                             "int y_dtype, str op) -> (Tensor, Tensor, Tensor)");
  core::define<norm_backward>(
      library,
      "_rms_norm_backward(Tensor dy, Tensor? dsum, Tensor sum, Tensor weight, Tensor factors, "
      "int other_dtype, bool for_weight, str op) -> (Tensor, Tensor, Tensor)");
  core::define_composite(library, "rms_norm(Tensor x, Tensor weight, float eps=1e-06) -> Tensor",
                         ops::rms_norm);
  core::define_composite(
      library,
      "add_rms_norm(Tensor x, Tensor residual, Tensor weight, float eps=1e-06) -> (Tensor, "
      "Tensor)",
      [](const Tensor& x, const Tensor& residual, const Tensor& weight, double eps) {
        const auto [normed, sum] = ops::add_rms_norm(x, residual, weight, eps);
        return std::tuple(normed, sum);
      });
}

}  // namespace
}  // namespace offgrid::transformer

namespace offgrid::ops {

using at::Tensor;

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  return transformer::checked_norm("rms_norm", x, {}, weight, eps)[0];
}

NormedSum add_rms_norm(const Tensor& x, const Tensor& residual, const Tensor& weight, double eps) {
  constexpr std::string_view kOp = "add_rms_norm";
  core::check_floating(kOp, "residual", residual);
  const auto results = transformer::checked_norm(kOp, x, residual, weight, eps);
  return {.normed = results[0], .sum = results[1]};
}

}  // namespace offgrid::ops
