// A DISCO layer behind autograd, whether its plan is given or described.
#pragma once

#include <optional>
#include <string_view>

#include "core/op.h"
#include "core/precision.h"
#include "core/saved.h"
#include "sphere/passes.h"

namespace offgrid::sphere {

// Checks all but x's grid, and returns the result's dtype.
at::ScalarType check_convolution(std::string_view op, int64_t kernels, const at::Tensor& x,
                                 const at::Tensor& weight, const at::Tensor& bias);

// A checked call with its plan.
struct Convolution {
  std::string_view op;
  Direction direction;
  at::ScalarType dtype;  // of the result
  at::MemoryFormat format;

  [[nodiscard]] at::Tensor forward(const at::Tensor& x, const at::Tensor& weight,
                                   const std::optional<at::Tensor>& bias) const;

  // Of x and of the weight, if asked for.
  [[nodiscard]] core::variable_list gradients(const at::Tensor& x, const at::Tensor& weight,
                                              const at::Tensor& grad, bool for_x,
                                              bool for_weight) const;

  // Both from differentiable ops, for a gradient of a gradient. They keep the K-fold planes whole.
  [[nodiscard]] core::variable_list composed_gradients(const at::Tensor& x,
                                                       const at::Tensor& weight,
                                                       const at::Tensor& grad) const;
};

// `How` has the dtype and the three functions of a Convolution.
template <class How>
struct Convolve : core::Function<Convolve<How>> {
  static at::Tensor forward(core::AutogradContext* context, const at::Tensor& x,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            const How& how) {
    context->save_for_backward({x, weight});
    context->saved_data["has_bias"] = bias.has_value();
    core::Saved<How>::put(context, how);
    return how.forward(x, weight, bias);
  }

  static core::variable_list backward(core::AutogradContext* context,
                                      const core::variable_list& grads) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const How& how = core::Saved<How>::get(context);
    const core::variable_list saved = context->get_saved_variables();
    core::variable_list result(2);
    if (at::GradMode::is_enabled()) {
      result = how.composed_gradients(saved[0], saved[1], grads[0]);
    } else if (context->needs_input_grad(0) || context->needs_input_grad(1)) {
      result = how.gradients(saved[0], saved[1], grads[0], context->needs_input_grad(0),
                             context->needs_input_grad(1));
    }
    result.resize(4);
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)) {
      result[2] = grads[0].sum({0, 2, 3}, /*keepdim=*/false, core::sum_dtype(how.dtype));
    }
    return result;
  }
};

}  // namespace offgrid::sphere
