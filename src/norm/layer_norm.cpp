// LayerNorm with a residual. libtorch's CUDA kernels give each row a block, which a short row
// leaves idle, and take only operands of one dtype.
#include "offgrid/ops/layer_norm.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>

#include <ATen/TensorOperators.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>

#include "core/checks.h"
#include "core/op.h"
#include "core/operands.h"
#include "core/precision.h"
#include "norm/kernels.h"

namespace offgrid::norm {
namespace {

using at::Tensor;
using core::aligned_rows;
using core::array_of;
using core::AutogradContext;
using core::variable_list;

constexpr std::string_view kOp = "layer_norm";

at::ScalarType widest_dtype(at::TensorList tensors) {
  at::ScalarType dtype = tensors[0].scalar_type();
  for (const Tensor& tensor : tensors) {
    dtype = tensor.defined() ? at::promote_types(dtype, tensor.scalar_type()) : dtype;
  }
  return dtype;
}

// The forward pass's operands, and each row's mean and factor.
struct Saved {
  Tensor x;
  Tensor weight;
  Tensor bias;
  Tensor means;
  Tensor factors;

  [[nodiscard]] NormRows rows() const {
    return {means.numel(),
            x.size(-1),
            array_of(x),
            array_of(weight),
            core::output_as<float>(means),
            core::output_as<float>(factors)};
  }
};

variable_list fused_gradients(const Saved& saved, const Tensor& grad) {
  core::Launch launch(kOp, grad.device());
  const NormRows rows = saved.rows();
  const Tensor dy = aligned_rows(grad);
  const Tensor dx = core::allocate(grad.sym_sizes(), saved.x.scalar_type(), grad.device());
  const Tensor parts = core::allocate({gradient_parts(rows.rows, rows.width), 2, rows.width},
                                      at::kFloat, grad.device());
  launch.on_cuda(LayerNormGradientParams{rows, array_of(dy), core::output_data(dx),
                                         core::output_as<float>(parts)});
  const Tensor sums = parts.sum(0);
  return {dx, sums[0], sums[1]};
}

// These are differentiable, by a formula that overflows in float16.
variable_list libtorch_gradients(const Saved& saved, const Tensor& grad,
                                 std::array<bool, 3> wanted) {
  const at::ScalarType dtype = at::GradMode::is_enabled()
                                   ? at::kFloat
                                   : widest_dtype({grad, saved.x, saved.weight, saved.bias});
  // On many rows, libtorch takes the size of the bias's gradient from the weight's.
  wanted[1] = wanted[1] || wanted[2];
  const auto [of_x, of_weight, of_bias] = at::native_layer_norm_backward(
      grad.to(dtype).contiguous(), saved.x.to(dtype), {grad.size(-1)}, saved.means, saved.factors,
      saved.weight.to(dtype), saved.bias.to(dtype), wanted);
  return {of_x, of_weight, of_bias};
}

// A row this wide, in whole vectors, fills libtorch's block, which then wins unless it needs a cast
// or an addition.
bool libtorch_is_faster(const Saved& operands, bool adds, at::ScalarType dtype) {
  constexpr int64_t kWideRow = 1536;
  const int64_t width = operands.x.size(-1);
  return width >= kWideRow && width % kernel::kPackLanes == 0 && !adds &&
         operands.x.scalar_type() == dtype && operands.weight.scalar_type() == dtype &&
         operands.bias.scalar_type() == dtype;
}

// Its operands are dense and aligned.
struct FusedLayerNorm : core::Function<FusedLayerNorm> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                        const Tensor& bias, const std::optional<Tensor>& residual, double eps,
                        at::ScalarType dtype) {
    core::Launch launch(kOp, x.device());
    Saved saved{.x = x, .weight = weight, .bias = bias};
    Tensor y;
    if (libtorch_is_faster(saved, residual.has_value(), dtype)) {
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      std::tie(y, saved.means, saved.factors) =
          at::native_layer_norm(x, {x.size(-1)}, weight, bias, eps);
    } else {
      core::Sizes of_rows(x.sym_sizes().begin(), x.sym_sizes().end());
      of_rows.back() = 1;
      saved.means = core::allocate(of_rows, at::kFloat, x.device());
      saved.factors = core::allocate(of_rows, at::kFloat, x.device());
      y = core::allocate(x.sym_sizes(), dtype, x.device());
      launch.on_cuda(LayerNormParams{saved.rows(), static_cast<float>(eps), array_of(bias),
                                     array_of(residual.value_or(Tensor())), array_of(y)});
    }
    context->save_for_backward({x, weight, bias, saved.means, saved.factors});
    context->saved_data["adds"] = residual.has_value();
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    // A hook on saved tensors may hand them back in another layout.
    variable_list tensors = context->get_saved_variables();
    std::ranges::transform(tensors, tensors.begin(), aligned_rows);
    const Saved saved{tensors[0], tensors[1], tensors[2], tensors[3], tensors[4]};
    variable_list results =
        at::GradMode::is_enabled() || core::is_traced(grads[0]) ||
                !fits_gradient_kernel(saved.x.size(-1))
            ? libtorch_gradients(saved, grads[0],
                                 {context->needs_input_grad(0), context->needs_input_grad(1),
                                  context->needs_input_grad(2)})
            : fused_gradients(saved, grads[0]);
    results.push_back(context->saved_data["adds"].toBool() ? grads[0] : Tensor());
    results.resize(6);
    return results;
  }
};

// The operands are x, weight, bias and the residual. A tracer sees only registered ops.
bool suits_kernels(at::TensorList operands, at::ScalarType dtype) {
  const Tensor& x = operands[0];
  const auto is_traced = [](const Tensor& one) { return one.defined() && core::is_traced(one); };
  return x.is_cuda() && std::ranges::none_of(operands, is_traced) && x.numel() > 0 &&
         at::promote_types(dtype, widest_dtype(operands)) != at::kDouble;
}

// libtorch's LayerNorm takes Meta tensors only under Python.
Tensor libtorch_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  if (!x.is_meta()) {
    return at::layer_norm_symint(x, {x.sym_size(-1)}, weight, bias, eps);
  }
  const Tensor centred = x - x.mean(-1, /*keepdim=*/true);
  return weight * centred * (centred.square().mean(-1, /*keepdim=*/true) + eps).rsqrt() + bias;
}

void check_operands(const Tensor& x, const Tensor& weight, const Tensor& bias,
                    const Tensor& residual, double eps) {
  core::check_floating(kOp, "x", x);
  TORCH_CHECK(x.dim() >= 1, kOp, ": x must have an axis of features, but is a scalar");
  const auto check = [&](std::string_view name, const Tensor& tensor, core::SizesRef sizes,
                         std::string_view shape) {
    core::check_floating(kOp, name, tensor);
    core::check_shape(kOp, name, tensor, sizes, shape);
    core::check_same_device(kOp, name, tensor, "x", x);
  };
  check("weight", weight, {x.sym_size(-1)}, "[features]");
  check("bias", bias, {x.sym_size(-1)}, "[features]");
  if (residual.defined()) {
    check("residual", residual, x.sym_sizes(), "like x");
  }
  TORCH_CHECK(eps >= 0 && std::isfinite(eps), kOp, ": eps must be finite and not negative, but is ",
              eps);
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define_composite(library,
                         "layer_norm(Tensor x, Tensor weight, Tensor bias, float eps=1e-05, "
                         "Tensor? residual=None, ScalarType? dtype=None) -> Tensor",
                         ops::layer_norm);
}

}  // namespace
}  // namespace offgrid::norm

namespace offgrid::ops {

using at::Tensor;
using core::aligned_rows;

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps,
                  const std::optional<Tensor>& residual, std::optional<at::ScalarType> dtype) {
  const Tensor addend = residual.value_or(Tensor());
  norm::check_operands(x, weight, bias, addend, eps);
  const std::array operands{x, weight, bias, addend};
  const at::ScalarType widest = norm::widest_dtype(operands);
  const at::ScalarType result = dtype.value_or(widest);
  TORCH_CHECK(result == at::kHalf || result == at::kBFloat16 || result == at::kFloat ||
                  result == at::kDouble,
              norm::kOp, ": dtype must be float16, bfloat16, float32 or float64, but is ", result);
  if (norm::suits_kernels(operands, result)) {
    return norm::FusedLayerNorm::apply(aligned_rows(x), aligned_rows(weight), aligned_rows(bias),
                                       core::if_defined(aligned_rows(addend)), eps, result);
  }
  // On the CPU, libtorch adds up the gradients of the weight and bias in the rows' dtype. In 16
  // bits, that loses much of a sum over thousands of rows. A residual is added before the rounding.
  const at::ScalarType common = at::promote_types(widest, result);
  const at::ScalarType wide = x.is_cpu() || addend.defined() ? core::sum_dtype(common) : common;
  const Tensor y = norm::libtorch_norm(x.to(wide), weight.to(wide), bias.to(wide), eps);
  return (addend.defined() ? y + addend : y).to(result);
}

}  // namespace offgrid::ops
