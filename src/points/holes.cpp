#include "points/holes.h"

#include <ATen/ops/mm.h>

#include "core/op.h"
#include "core/precision.h"
#include "points/layout.h"

namespace offgrid::points {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;

// `rows` are dense and the caller's own.
Tensor clear_holes(std::string_view op, Tensor rows, const Tensor& xyz) {
  if (rows.is_meta()) {
    return rows;
  }
  if (rows.requires_grad() || core::is_traced(rows)) {
    return rows.masked_fill(xyz.isfinite().all(-1).logical_not_().view({-1, 1}), 0);
  }
  core::Launch(op, rows.device())(ClearHolesParams{.holes = holes_of(xyz),
                                                   .rows = rows.size(0),
                                                   .row_bytes = rows.size(1) * rows.element_size(),
                                                   .values = core::output_data(rows)});
  return rows;
}

// A hole spoils only its own row of the product, which is cheaper to clear than the input is to
// copy. Only the weight's gradient sums over the points, and needs the copy.
struct LinearWithoutHoles : core::Function<LinearWithoutHoles> {
  static Tensor forward(AutogradContext* context, const Tensor& rows, const Tensor& weight,
                        const Tensor& xyz, std::string_view op, bool are_holes_read) {
    context->save_for_backward({rows, weight, xyz});
    context->saved_data["op"] = op;
    context->saved_data["are_holes_read"] = are_holes_read;
    const Tensor products = at::mm(rows, weight.t());
    return are_holes_read ? clear_holes(op, products, xyz) : products;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const std::string_view op = context->saved_data["op"].toStringView();
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    variable_list gradients(5);
    if (context->needs_input_grad(1)) {
      gradients[1] = at::mm(
          grads[0].t(), clear_holes(op, saved[0].clone(at::MemoryFormat::Contiguous), saved[2]));
    }
    if (context->needs_input_grad(0)) {
      const Tensor of_rows = at::mm(grads[0], saved[1]);
      gradients[0] = context->saved_data["are_holes_read"].toBool()
                         ? clear_holes(op, of_rows, saved[2])
                         : of_rows;
    }
    return gradients;
  }
};

}  // namespace

Holes holes_of(const Tensor& xyz) {
  return {.xyz = core::input_data(xyz),
          .is_double = xyz.defined() && xyz.scalar_type() == at::kDouble};
}

Tensor linear_without_holes(std::string_view op, const Tensor& rows, const Tensor& weight,
                            const Tensor& xyz, bool are_holes_read) {
  const at::ScalarType dtype = core::autocast_dtype(weight);
  return LinearWithoutHoles::apply(rows.to(dtype), weight.to(dtype), widened(xyz.detach()), op,
                                   are_holes_read);
}

}  // namespace offgrid::points
