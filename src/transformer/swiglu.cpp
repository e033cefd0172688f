// The gated activation, alone or with the projection that follows it.
#include <array>

#include "offgrid/ops/transformer.h"

#include "core/checks.h"
#include "core/once_differentiable.h"
#include "core/precision.h"
#include "transformer/projection.h"
#include "transformer/swiglu_kernels.h"

namespace offgrid::transformer {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;

template <class Kernel>
void launch_elementwise(at::TensorList inputs, const Kernel& kernel) {
  const Tensor& first = inputs.front();
  core::Launch launch("swiglu", first.device());  // NOLINT(misc-const-correctness): called below
  const DType dtype = core::kernel_dtype(first.scalar_type());
  const int lanes =
      lanes_for(dtype, first.numel() % kWideLanes == 0 && core::vector_aligned(inputs));
  launch(Launchable<Kernel>{dtype, lanes, first.numel() / lanes, lanes, kernel});
}

Tensor new_like(const Tensor& x) {
  return core::allocate(x.sym_sizes(), x.scalar_type(), x.device());
}

Tensor swiglu_forward(const Tensor& gate, const Tensor& up) {
  Tensor product = new_like(gate);
  if (core::has_values(gate)) {
    const std::array in{gate.contiguous(), up.contiguous()};
    launch_elementwise(
        in, Swiglu{core::input_data(in[0]), core::input_data(in[1]), core::output_data(product)});
  }
  return product;
}

// The gradients of `gate` and `up`, and the product if it is asked for.
std::tuple<Tensor, Tensor, Tensor> swiglu_backward(const Tensor& dproduct, const Tensor& gate,
                                                   const Tensor& up, bool with_product) {
  const Tensor dgate = new_like(gate);
  const Tensor dup = new_like(gate);
  const Tensor product =
      with_product ? new_like(gate) : core::allocate({0}, gate.scalar_type(), gate.device());
  if (core::has_values(gate)) {
    const std::array in{gate.contiguous(), up.contiguous(), dproduct.contiguous()};
    launch_elementwise(in, SwigluGradient{{core::input_data(in[0]), core::input_data(in[1]),
                                           with_product ? core::output_data(product) : nullptr},
                                          core::input_data(in[2]),
                                          core::output_data(dgate),
                                          core::output_data(dup)});
  }
  return {dgate, dup, product};
}

// With a weight, the operands are matrices.
struct GatedActivation : core::Function<GatedActivation> {
  static Tensor forward(AutogradContext* context, const Tensor& gate, const Tensor& up,
                        const std::optional<Tensor>& weight) {
    context->save_for_backward({gate, up, weight.value_or(Tensor())});
    const Tensor product = core::below<swiglu_forward>(gate, up);
    return weight.has_value() ? product.mm(weight->t()) : product;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& weight = saved[2];
    const bool for_weight = weight.defined() && context->needs_input_grad(2);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    return core::once_differentiable(
        weight.defined() ? "swiglu_linear" : "swiglu", {saved[0], saved[1], weight, grads[0]}, [&] {
          const auto [dgate, dup, product] = core::below<swiglu_backward>(
              weight.defined() ? grads[0].mm(weight) : grads[0], saved[0], saved[1], for_weight);
          return variable_list{dgate, dup, for_weight ? grads[0].t().mm(product) : Tensor()};
        });
  }
};

void check_gate(std::string_view op, const Tensor& gate, const Tensor& up) {
  core::check_floating(op, "gate", gate);
  core::check_like(op, "up", up, gate.sym_sizes(), "gate", gate);
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<swiglu_forward>(library, "_swiglu(Tensor gate, Tensor up) -> Tensor");
  core::define<swiglu_backward>(library,
                                "_swiglu_backward(Tensor dproduct, Tensor gate, Tensor up, "
                                "bool with_product) -> (Tensor, Tensor, Tensor)");
  core::define_composite(library, "swiglu(Tensor gate, Tensor up) -> Tensor", ops::swiglu);
  core::define_composite(library, "swiglu_linear(Tensor gate, Tensor up, Tensor weight) -> Tensor",
                         ops::swiglu_linear);
}

}  // namespace
}  // namespace offgrid::transformer

namespace offgrid::ops {

using at::Tensor;

Tensor swiglu(const Tensor& gate, const Tensor& up) {
  transformer::check_gate("swiglu", gate, up);
  return transformer::GatedActivation::apply(gate, up, std::optional<Tensor>());
}

Tensor swiglu_linear(const Tensor& gate, const Tensor& up, const Tensor& weight) {
  constexpr std::string_view kOp = "swiglu_linear";
  transformer::check_gate(kOp, gate, up);
  transformer::check_projection(kOp, "gate", gate, weight);
  const at::ScalarType dtype = core::autocast_dtype(gate);
  core::Sizes sizes(gate.sym_sizes());
  sizes.back() = weight.sym_size(0);
  return transformer::GatedActivation::apply(transformer::as_rows(gate.to(dtype)),
                                             transformer::as_rows(up.to(dtype)),
                                             std::optional(weight.to(dtype)))
      .view_symint(sizes);
}

}  // namespace offgrid::ops
