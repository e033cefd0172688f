// A linear map behind autograd. Its gradient is its adjoint, so it is differentiable to any order.
#pragma once

#include <functional>

#include "core/op.h"
#include "core/saved.h"

namespace offgrid::sphere {

struct LinearMap : core::Function<LinearMap> {
  using Run = std::function<at::Tensor(const at::Tensor& x, bool is_adjoint)>;

  static at::Tensor forward(core::AutogradContext* context, const at::Tensor& x, const Run& run,
                            bool is_adjoint) {
    core::Saved<Run>::put(context, run);
    context->saved_data["is_adjoint"] = is_adjoint;
    return run(x, is_adjoint);
  }

  static core::variable_list backward(core::AutogradContext* context,
                                      const core::variable_list& grads) {
    return {apply(grads[0], core::Saved<Run>::get(context),
                  !context->saved_data["is_adjoint"].toBool()),
            {},
            {}};
  }
};

}  // namespace offgrid::sphere
