#include "offgrid/ops/crps.h"

#include <ATen/TensorOperators.h>

#include "core/checks.h"
#include "core/op.h"
#include "core/precision.h"
#include "sphere/crps_kernels.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;

constexpr std::string_view kCrps = "pointwise_crps";

// The scores, or their slopes by the members.
Tensor launch_crps(const Tensor& forecasts, const Tensor& observations, double alpha,
                   bool for_slopes) {
  constexpr int64_t kMaxMembers = 1024;  // ranking costs their square
  TORCH_CHECK(forecasts.dim() >= 2 && !core::known_above(1, forecasts.sym_size(1)) &&
                  !core::known_above(forecasts.sym_size(1), kMaxMembers),
              kCrps, ": forecasts must be [B, E, ..] with 1 to ", kMaxMembers,
              " members, but have shape ", forecasts.sym_sizes());
  TORCH_CHECK(alpha >= 0 && alpha <= 1, kCrps, ": alpha must be from 0 to 1, but is ", alpha);
  const at::ScalarType dtype = forecasts.scalar_type();
  TORCH_CHECK(dtype == core::sum_dtype(dtype), kCrps, ": the inner op takes float32 or float64");
  core::Sizes sizes(forecasts.sym_sizes());
  sizes.erase(sizes.begin() + 1);
  core::check_like(kCrps, "observations", observations, sizes, "forecasts", forecasts);
  Tensor out = core::allocate(for_slopes ? forecasts.sym_sizes() : core::SizesRef(sizes), dtype,
                              forecasts.device());
  if (!core::has_values(out)) {
    return out;
  }
  const Tensor x = forecasts.contiguous();
  const Tensor y = observations.contiguous();
  const auto members = static_cast<double>(x.size(1));
  const double weight =
      members > 1 ? (members - 1 + alpha) / (members * members * (members - 1)) : 0;
  const auto run = [&]<class A>(A) {
    A* const result = core::output_as<A>(out);
    core::Launch(kCrps, x.device())(kernel::ForEach<CellCrps<A>>{
        y.numel(),
        {x.size(1), y.numel() / y.size(0), static_cast<A>(weight), x.const_data_ptr<A>(),
         y.const_data_ptr<A>(), for_slopes ? nullptr : result, for_slopes ? result : nullptr},
        x.size(1) * x.size(1)});
  };
  dtype == at::kDouble ? run(double{}) : run(float{});
  return out;
}

struct PointwiseCrps : core::Function<PointwiseCrps> {
  static Tensor forward(core::AutogradContext* context, const Tensor& forecasts,
                        const Tensor& observations, double alpha) {
    context->save_for_backward({forecasts, observations});
    context->saved_data["alpha"] = alpha;
    return core::below<launch_crps>(forecasts, observations, alpha, false);
  }

  // The slopes are piecewise constant.
  static core::variable_list backward(core::AutogradContext* context,
                                      const core::variable_list& grads) {
    const core::variable_list saved = context->get_saved_variables();
    const Tensor of_members =
        grads[0].unsqueeze(1) *
        core::below<launch_crps>(saved[0], saved[1], context->saved_data["alpha"].toDouble(), true);
    return {of_members, context->needs_input_grad(1) ? of_members.sum(1) * -1 : Tensor(), {}};
  }
};

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<launch_crps>(
      library,
      "_crps(Tensor forecasts, Tensor observations, float alpha, bool for_slopes) -> Tensor");
  core::define_composite(
      library, "pointwise_crps(Tensor forecasts, Tensor observations, float alpha=1.0) -> Tensor",
      ops::pointwise_crps);
}

}  // namespace
}  // namespace offgrid::sphere

at::Tensor offgrid::ops::pointwise_crps(const at::Tensor& forecasts, const at::Tensor& observations,
                                        double alpha) {
  core::check_floating(sphere::kCrps, "forecasts", forecasts);
  core::check_floating(sphere::kCrps, "observations", observations);
  const at::ScalarType dtype = core::sum_dtype(forecasts.scalar_type());
  return sphere::PointwiseCrps::apply(forecasts.to(dtype), observations.to(dtype), alpha);
}
