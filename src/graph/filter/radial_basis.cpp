// The derivatives of the radial basis are the same primitive at higher orders.
#include "graph/filter/radial_basis.h"

#include <ATen/ATen.h>

#include "offgrid/ops/messages.h"

#include "core/op.h"
#include "graph/arguments.h"
#include "graph/pack_launches.h"

namespace offgrid::graph {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;

constexpr std::string_view kRadialBasis = "radial_basis";

Tensor launch_radial_basis(const Tensor& lengths, const Tensor& centres, const Tensor& widths,
                           double cutoff, int64_t gaussian_order, int64_t envelope_order) {
  const at::ScalarType dtype = core::sum_dtype(lengths.scalar_type());
  const auto operand = [&](const Tensor& tensor, const SymInt& size) {
    return pack_operand(kRadialBasis, "an operand", tensor, {size}, dtype, lengths);
  };
  const std::array in{operand(lengths, -1), operand(centres, -1),
                      operand(widths, centres.sym_numel())};
  Tensor out =
      core::allocate({lengths.sym_numel(), centres.sym_numel() + 1}, dtype, lengths.device());
  const int lane_bits = out.is_cuda() ? 3 : 0;
  const auto run = [&]<class A>(A) {
    core::Launch(kRadialBasis, lengths.device())(kernel::ForEach<RadialBasis<A>>{
        out.size(0) << lane_bits,
        {centres.numel(), lane_bits, static_cast<int>(gaussian_order),
         static_cast<int>(envelope_order), static_cast<A>(cutoff), input_as<A>(in[0]),
         input_as<A>(in[1]), input_as<A>(in[2]), core::output_as<A>(out)},
        8 * out.size(1)});
  };
  if (core::has_values(out) && dtype == at::kDouble) {
    run(double{});
  } else if (core::has_values(out)) {
    run(float{});
  }
  return out;
}

struct RadialBasisFunction : core::Function<RadialBasisFunction> {
  static Tensor forward(AutogradContext* context, const Tensor& lengths, const Tensor& centres,
                        const Tensor& widths, double cutoff, int64_t gaussian_order,
                        int64_t envelope_order) {
    context->save_for_backward({lengths, centres, widths});
    context->saved_data["cutoff"] = cutoff;
    context->saved_data["gaussian"] = gaussian_order;
    context->saved_data["envelope"] = envelope_order;
    return core::below<launch_radial_basis>(lengths, centres, widths, cutoff, gaussian_order,
                                            envelope_order);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list in = context->get_saved_variables();
    const int64_t order = context->saved_data["gaussian"].toInt();
    const auto raised = [&](int64_t gaussian, int64_t envelope) {
      return core::call<launch_radial_basis>(
          in[0], in[1], in[2], context->saved_data["cutoff"].toDouble(), order + gaussian,
          context->saved_data["envelope"].toInt() + envelope);
    };
    const auto of_gaussians = [&](const Tensor& terms) {
      return (grads[0] * terms).slice(1, 0, -1);
    };
    const Tensor slopes = raised(1, 0);
    variable_list gradients = core::leading_gradients(launch_radial_basis, {});
    if (context->needs_input_grad(0)) {
      gradients[0] = (grads[0] * (slopes + raised(0, 1))).sum(1);
    }
    if (context->needs_input_grad(1)) {
      gradients[1] = -of_gaussians(slopes).sum(0);
    }
    if (context->needs_input_grad(2)) {
      gradients[2] = -(of_gaussians(slopes) * (in[0].unsqueeze(1) - in[1]) +
                       order * of_gaussians(raised(0, 0)))
                          .sum(0) /
                     in[2];
    }
    return gradients;
  }
};

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<launch_radial_basis, RadialBasisFunction>(
      library,
      "_radial_basis(Tensor lengths, Tensor centres, Tensor widths, float cutoff, int "
      "gaussian_order, int envelope_order) -> Tensor");
  core::define_composite(
      library,
      "radial_basis(Tensor lengths, Tensor centres, Tensor widths, float cutoff) -> Tensor",
      ops::radial_basis);
}

}  // namespace
}  // namespace offgrid::graph

namespace offgrid::ops {

at::Tensor radial_basis(const at::Tensor& lengths, const at::Tensor& centres,
                        const at::Tensor& widths, double cutoff) {
  constexpr std::string_view kOp = graph::kRadialBasis;
  TORCH_CHECK(cutoff > 0 && std::isfinite(cutoff), kOp,
              ": cutoff must be positive and finite, but is ", cutoff);
  const at::Tensor wide = graph::in_sum_dtype(kOp, "lengths", lengths, {-1}, "[E]", lengths);
  const at::Tensor places = graph::in_sum_dtype(kOp, "centres", centres, {-1}, "[K]", lengths);
  return core::call<graph::launch_radial_basis>(
      wide, places, graph::in_sum_dtype(kOp, "widths", widths, places.sym_sizes(), "[K]", lengths),
      cutoff, 0, 0);
}

}  // namespace offgrid::ops
