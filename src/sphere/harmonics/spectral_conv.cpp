#include "offgrid/ops/spectral_conv.h"

#include <ATen/ATen.h>

#include "core/checks.h"
#include "core/precision.h"
#include "sphere/harmonics/cuda_kernels.h"
#include "sphere/harmonics/triangles.h"
#include "sphere/linear_map.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;

constexpr std::string_view kMixDegrees = "mix_degrees";
constexpr std::string_view kSpectralConv = "spectral_conv";

// On triangles [l, m <= l, planes, 2] and weights [L, G, Cin / G, Cout / G, 2]. `sizes` holds all
// but the product and its operands.
struct MixTriangles : core::Function<MixTriangles> {
  static Tensor forward(core::AutogradContext* context, const Tensor& left, const Tensor& right,
                        MixProduct product, const MixParams& sizes) {
    MixParams p = sizes;
    const int64_t channels = product == MixProduct::kOutputs ? p.outputs : p.inputs;
    Tensor out = product == MixProduct::kWeights
                     ? left.new_empty({p.degrees, p.groups, p.inputs, p.outputs, 2})
                     : left.new_empty({left.size(0), channels * p.batch * p.groups, 2});
    const Tensor operands[]{dense_pairs(left), dense_pairs(right)};
    p.product = product;
    p.is_exact = !core::allows_tf32();
    p.left = operands[0].const_data_ptr<float>();
    p.right = operands[1].const_data_ptr<float>();
    p.out = core::output_as<float>(out);
    core::Launch(kMixDegrees, left.device()).on_cuda(p);
    context->save_for_backward({left, right});
    core::Saved<MixParams>::put(context, p);
    return out;
  }

  static core::variable_list backward(core::AutogradContext* context,
                                      const core::variable_list& grads) {
    const MixParams& p = core::Saved<MixParams>::get(context);
    const core::variable_list saved = context->get_saved_variables();
    const Tensor& left = saved[0];
    const Tensor& right = saved[1];
    const Tensor& grad = grads[0];
    const auto wanted = [&](size_t i, const Tensor& a, const Tensor& b, MixProduct product) {
      return context->needs_input_grad(i) ? apply(a, b, product, p) : Tensor();
    };
    using enum MixProduct;
    if (p.product == kOutputs) {
      return {wanted(0, grad, right, kInputs), wanted(1, left, grad, kWeights), {}, {}};
    }
    if (p.product == kInputs) {
      return {wanted(0, grad, right, kOutputs), wanted(1, grad, left, kWeights), {}, {}};
    }
    return {wanted(0, right, grad, kInputs), wanted(1, left, grad, kOutputs), {}, {}};
  }
};

// `x` is [B, Cin, ...].
void check_mixing_weight(std::string_view op, const Tensor& x, const Tensor& weight,
                         const c10::SymInt& degrees) {
  core::check_strided(op, "weight", weight);
  core::check_shape(op, "weight", weight, {-1, -1, -1, degrees}, "[G, Cin / G, Cout / G, L]");
  TORCH_CHECK(weight.is_complex(), op, ": weight must be complex, but is ", weight.scalar_type());
  TORCH_CHECK(weight.device() == x.device(), op, ": weight is on ", weight.device(),
              ", but the input is on ", x.device());
  TORCH_CHECK(core::agree(weight.sym_size(0) * weight.sym_size(1), x.sym_size(1)), op,
              ": a weight of shape ", weight.sym_sizes(), " does not take ", x.sym_size(1),
              " channels");
}

// `x` is real, and [B, Cin, ...].
bool mixes_triangles(const Tensor& x, const Tensor& weight) {
  return takes_triangles(x) && core::has_values(x) && weight.numel() > 0 &&
         x.size(0) * weight.size(0) * std::max(weight.size(1), weight.size(2)) <=
             kMostTrianglePlanes;
}

Tensor mix_triangle(const Tensor& triangle, const Tensor& weight) {
  const auto size = [&](int64_t axis) { return static_cast<int>(weight.size(axis)); };
  const Tensor matrices = weight.to(at::kComplexFloat).resolve_conj().resolve_neg();
  return MixTriangles::apply(
      triangle, at::view_as_real(matrices.permute({3, 0, 1, 2})), MixProduct::kOutputs,
      MixParams{.degrees = size(3),
                .batch = static_cast<int>(triangle.size(1)) / (size(0) * size(1)),
                .groups = size(0),
                .inputs = size(1),
                .outputs = size(2)});
}

// From the square to the triangle. The way back is its adjoint.
LinearMap::Run packing(int64_t degrees) {
  return [=](const Tensor& in, bool unpacks) {
    if (!unpacks) {
      return pack_triangle(kMixDegrees, in, {});
    }
    Tensor square = in.new_empty({in.size(1), degrees, degrees, 2});
    unpack_triangle(kMixDegrees, in, {}, square);
    return square;
  };
}

// Between fields and their orthonormal triangle.
LinearMap::Run triangle_transform(const ops::HarmonicPlan& plan, bool is_inverse) {
  return [=](const Tensor& in, bool is_adjoint) {
    const LegendreStage stage = stage_of(plan.harmonics(), {false, is_inverse}, is_adjoint, in);
    if (is_inverse == is_adjoint) {
      return analyse_to_triangle(plan.harmonics(), stage, in);
    }
    Tensor fields = in.new_empty({in.size(1), plan.grid().nlat(), plan.grid().nlon()});
    synthesise_from_triangle(plan.harmonics(), stage, in, fields);
    return fields;
  };
}

}  // namespace
}  // namespace offgrid::sphere

namespace offgrid::ops {

using at::Tensor;

Tensor mix_degrees(const Tensor& coefficients, const Tensor& weight) {
  using sphere::kMixDegrees;
  core::check_strided(kMixDegrees, "coefficients", coefficients);
  core::check_shape(kMixDegrees, "coefficients", coefficients, {-1, -1, -1, -1}, "[B, Cin, L, L]");
  const c10::SymInt degrees = coefficients.sym_size(2);
  core::check_shape(kMixDegrees, "coefficients", coefficients, {-1, -1, degrees, degrees},
                    "[B, Cin, L, L]");
  const at::ScalarType dtype = coefficients.scalar_type();
  TORCH_CHECK(dtype == at::kComplexFloat || dtype == at::kComplexDouble, kMixDegrees,
              ": the coefficients must be complex64 or complex128, but are ", dtype);
  sphere::check_mixing_weight(kMixDegrees, coefficients, weight, degrees);
  const Tensor pairs = at::view_as_real(coefficients.resolve_conj().resolve_neg());
  if (sphere::mixes_triangles(pairs, weight)) {
    const sphere::LinearMap::Run packing = sphere::packing(weight.size(3));
    const Tensor mixed =
        sphere::mix_triangle(sphere::LinearMap::apply(pairs.flatten(0, 1), packing, false), weight);
    return at::view_as_complex(sphere::LinearMap::apply(mixed, packing, true))
        .unflatten(0, {pairs.size(0), -1});
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return coefficients.tril()
      .unflatten_symint(1, {weight.sym_size(0), weight.sym_size(1)})
      .permute({3, 1, 4, 0, 2})
      .flatten(2, 3)
      .matmul(weight.to(dtype).permute({3, 0, 1, 2}))
      .unflatten_symint(2, {degrees, coefficients.sym_size(0)})
      .permute({3, 1, 4, 0, 2})
      .flatten(1, 2);
}

Tensor spectral_conv(const Tensor& x, const Tensor& weight, const HarmonicPlan& from,
                     const HarmonicPlan& to) {
  using sphere::kSpectralConv;
  core::check_floating(kSpectralConv, "x", x);
  core::check_shape(kSpectralConv, "x", x, {-1, -1, from.grid().nlat(), from.grid().nlon()},
                    "[B, Cin, nlat, nlon]");
  TORCH_CHECK(from.degrees() == to.degrees(), kSpectralConv,
              ": the plans must have the same L, but have ", from.degrees(), " and ", to.degrees());
  sphere::check_mixing_weight(kSpectralConv, x, weight, from.degrees());
  const Tensor fields = x.to(core::sum_dtype(x.scalar_type()));
  // The factors of equal norms cancel.
  if (from.harmonics().options.norm != to.harmonics().options.norm ||
      !sphere::mixes_triangles(fields, weight)) {
    return inverse_sht(mix_degrees(sht(fields, from), weight), to);
  }
  const Tensor mixed =
      sphere::mix_triangle(sphere::LinearMap::apply(fields.flatten(0, 1),
                                                    sphere::triangle_transform(from, false), false),
                           weight);
  return sphere::LinearMap::apply(mixed, sphere::triangle_transform(to, true), false)
      .unflatten(0, {x.size(0), -1});
}

}  // namespace offgrid::ops
