#include <cmath>

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>

#include "offgrid/nn/sphere.h"

#include "common/band_rows.h"

namespace offgrid::nn {
namespace {

using at::Tensor;

const char* name_of(bool transposes) {
  return transposes ? "DiscreteContinuousConvTransposeS2" : "DiscreteContinuousConvS2";
}

ops::DiscoPlan checked_plan(const DiscreteContinuousConvS2Options& options, bool transposes) {
  TORCH_CHECK(options.groups() > 0 && options.in_channels() > 0 && options.out_channels() > 0 &&
                  options.in_channels() % options.groups() == 0 &&
                  options.out_channels() % options.groups() == 0,
              name_of(transposes), ": in_channels (", options.in_channels(), ") and out_channels (",
              options.out_channels(), ") must be positive multiples of groups (", options.groups(),
              ")");
  const GridShape fine = transposes ? options.out_shape() : options.in_shape();
  const GridShape coarse = transposes ? options.in_shape() : options.out_shape();
  if (const std::optional<ops::Psi>& psi = options.psi(); psi.has_value()) {
    return {*psi, fine, coarse};
  }
  const ops::SphereGrid from(options.in_shape()[0], options.in_shape()[1], options.grid_in());
  const ops::SphereGrid to(options.out_shape()[0], options.out_shape()[1], options.grid_out());
  const ops::PsiOptions sampling{.basis_norm_mode = options.basis_norm_mode(),
                                 .theta_cutoff = options.theta_cutoff(),
                                 .transpose = transposes};
  if (options.basis() != nullptr) {
    return {ops::disco_psi(from, to, *options.basis(), sampling), fine, coarse};
  }
  return ops::DiscoPlan::shared(from, to, options.basis_type(), options.kernel_shape(), sampling);
}

}  // namespace

template <class Derived, bool kTransposes>
DiscoLayer<Derived, kTransposes>::DiscoLayer(DiscreteContinuousConvS2Options options_)
    : options(std::move(options_)), plan_(checked_plan(options, kTransposes)), band_{plan_} {
  DiscoLayer::reset();
}

template <class Derived, bool kTransposes>
void DiscoLayer<Derived, kTransposes>::reset() {
  weight = this->register_parameter(
      "weight", at::empty({options.out_channels(), options.in_channels() / options.groups(),
                           plan_.kernel_size()}));
  bias = options.bias() ? this->register_parameter("bias", at::empty({options.out_channels()}))
                        : Tensor();
  reset_parameters();
}

template <class Derived, bool kTransposes>
void DiscoLayer<Derived, kTransposes>::reset_parameters() {
  const c10::NoGradGuard no_grad;
  weight.normal_(0, 1 / std::sqrt(static_cast<double>(weight.size(1) * weight.size(2))));
  if (bias.defined()) {
    bias.zero_();
  }
}

template <class Derived, bool kTransposes>
void DiscoLayer<Derived, kTransposes>::split(const train::Domain& domain) {
  band_ = {plan_};
  if (domain.is_split()) {
    const BandRows rows(name_of(kTransposes), plan_.rows_read(kTransposes), options.in_shape()[0],
                        domain);
    band_ = {kTransposes ? plan_.cropped(rows.output, rows.input)
                         : plan_.cropped(rows.input, rows.output),
             domain, rows.halo};
  }
}

template <class Derived, bool kTransposes>
Tensor DiscoLayer<Derived, kTransposes>::convolve(const Tensor& x) const {
  TORCH_CHECK(!x.defined() || x.dim() != 4 || x.size(1) == options.in_channels(),
              name_of(kTransposes), ": the input must have ", options.in_channels(),
              " channels, but has shape ", x.sizes());
  const Tensor wide = band_.domain.halo_exchange(x, -2, options.in_shape()[0], band_.halo);
  return kTransposes ? ops::disco_conv_transpose(wide, weight, bias, band_.plan)
                     : ops::disco_conv(wide, weight, bias, band_.plan);
}

template <class Derived, bool kTransposes>
void DiscoLayer<Derived, kTransposes>::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::" << name_of(kTransposes) << "(" << options.in_channels() << ", "
         << options.out_channels() << ", in_shape=" << at::IntArrayRef(options.in_shape())
         << ", out_shape=" << at::IntArrayRef(options.out_shape())
         << ", kernel_size=" << plan_.kernel_size() << ", groups=" << options.groups()
         << ", bias=" << (options.bias() ? "true" : "false") << ")";
}

template class DiscoLayer<DiscreteContinuousConvS2Impl, false>;
template class DiscoLayer<DiscreteContinuousConvTransposeS2Impl, true>;

ResampleS2Impl::ResampleS2Impl(ResampleS2Options options_)
    : options(std::move(options_)),
      plan_({options.nlat_in(), options.nlon_in(), options.grid_in()},
            {options.nlat_out(), options.nlon_out(), options.grid_out()}),
      band_{plan_} {
  // An empty field, so that an unknown mode throws now.
  ops::resample_s2(at::empty({0, options.nlat_in(), options.nlon_in()}), plan_, options.mode());
}

Tensor ResampleS2Impl::forward(const Tensor& x) {
  return ops::resample_s2(band_.domain.halo_exchange(x, -2, options.nlat_in(), band_.halo),
                          band_.plan, options.mode());
}

void ResampleS2Impl::split(const train::Domain& domain) {
  band_ = {plan_};
  if (domain.is_split()) {
    const BandRows rows("ResampleS2", plan_.rows_read(), options.nlat_in(), domain);
    band_ = {plan_.cropped(rows.input, rows.output), domain, rows.halo};
  }
}

void ResampleS2Impl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::ResampleS2(" << options.nlat_in() << ", " << options.nlon_in() << ", "
         << options.nlat_out() << ", " << options.nlon_out() << ", mode=" << options.mode() << ")";
}

QuadratureS2Impl::QuadratureS2Impl(QuadratureS2Options options_)
    : options(std::move(options_)),
      grid_(options.img_shape()[0], options.img_shape()[1], options.grid()) {}

Tensor QuadratureS2Impl::forward(const Tensor& x) {
  return quadrature_s2(x, grid_, options.normalize(), domain_);
}

void QuadratureS2Impl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::QuadratureS2(" << at::IntArrayRef(options.img_shape())
         << ", grid=" << options.grid().kind()
         << ", normalize=" << (options.normalize() ? "true" : "false") << ")";
}

}  // namespace offgrid::nn
