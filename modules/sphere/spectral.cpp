#include "offgrid/nn/spectral.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include <ATen/ATen.h>

#include "offgrid/ops/spectral_conv.h"

namespace offgrid::nn {
namespace {

using at::Tensor;

struct MixingShape {
  std::string_view layer;
  int64_t in_channels;
  int64_t out_channels;
  int64_t groups;
  int64_t degrees;
  bool by_order = false;
  bool is_separable = false;

  [[nodiscard]] bool is_by_degree() const { return !by_order && !is_separable; }

  // In memory the degrees and orders come first, so that each one's matrix is dense.
  [[nodiscard]] Tensor new_weight(double gain) const {
    TORCH_CHECK(groups > 0 && in_channels > 0 && out_channels > 0 && in_channels % groups == 0 &&
                    out_channels % groups == 0,
                layer, ": in_channels (", in_channels, ") and out_channels (", out_channels,
                ") must be positive multiples of num_groups (", groups, ")");
    TORCH_CHECK(!is_separable || in_channels == out_channels, layer,
                ": a separable layer keeps its channels, but has ", in_channels, " and ",
                out_channels);
    TORCH_CHECK(gain >= 0, layer, ": gain must not be negative, but is ", gain);
    const int64_t modes = by_order ? 2 : 1;
    std::vector<int64_t> sizes(modes, degrees);
    sizes.insert(sizes.end(), {groups, in_channels / groups});
    if (!is_separable) {
      sizes.push_back(out_channels / groups);
    }
    Tensor weight =
        at::randn(sizes, at::kComplexFloat)
            .mul_(std::sqrt(gain * static_cast<double>(groups) / static_cast<double>(in_channels)));
    for (int64_t axis = 0; axis < modes; ++axis) {
      weight = weight.movedim(0, -1);
    }
    weight.select(-1, 0).mul_(std::numbers::sqrt2);
    return weight.detach();
  }

  void check(const Tensor& x, const ops::HarmonicPlan& plan, const train::Domain& domain) const {
    const int64_t rows = domain.share(plan.grid().nlat()).size();
    TORCH_CHECK(x.dim() == 4 && x.size(1) == in_channels && x.size(2) == rows &&
                    x.size(3) == plan.grid().nlon(),
                layer, ": x must be [B, ", in_channels, ", ", rows, ", ", plan.grid().nlon(),
                "], but has shape ", x.sizes());
  }

  // Of this member's degrees.
  [[nodiscard]] Tensor mix(const Tensor& coefficients, const Tensor& parameter,
                           const train::Domain& domain) const {
    if (is_by_degree() && !domain.is_split()) {
      return ops::mix_degrees(coefficients, parameter);
    }
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Tensor c = coefficients.unflatten(1, {groups, in_channels / groups});
    if (is_separable) {
      const Tensor weight = domain.part_of(parameter, 2).to(c.scalar_type());
      return (c * (by_order ? weight : weight.unsqueeze(3))).flatten(1, 2);
    }
    // Narrowed in the order of its memory, in which its gradient then comes.
    const Tensor weight =
        domain
            .part_of(
                by_order ? parameter.permute({3, 4, 0, 1, 2}) : parameter.permute({3, 0, 1, 2}), 0)
            .to(c.scalar_type());
    if (by_order) {
      return c.permute({3, 4, 1, 0, 2}).matmul(weight).permute({3, 2, 4, 0, 1}).flatten(1, 2);
    }
    return c.permute({3, 1, 4, 0, 2})
        .flatten(2, 3)
        .matmul(weight)
        .unflatten(2, {degrees, c.size(0)})
        .permute({3, 1, 4, 0, 2})
        .flatten(1, 2);
  }
};

MixingShape mixing_of(const SpectralConvS2Options& options, int64_t degrees) {
  return {"SpectralConvS2", options.in_channels(), options.out_channels(), options.num_groups(),
          degrees};
}

MixingShape mixing_of(const SpectralConvOptions& options) {
  return {"SpectralConv",
          options.in_channels(),
          options.out_channels(),
          options.num_groups(),
          options.forward_transform().degrees(),
          options.operator_type() == "diagonal",
          options.separable()};
}

std::pair<ops::HarmonicPlan, ops::HarmonicPlan> plans_of(const SpectralConvS2Options& options) {
  const ops::SphereGrid from(options.in_shape()[0], options.in_shape()[1], options.grid_in());
  const ops::SphereGrid to(options.out_shape()[0], options.out_shape()[1], options.grid_out());
  const int64_t degrees =
      std::min(ops::HarmonicPlan(from).degrees(), ops::HarmonicPlan(to).degrees());
  const ops::HarmonicPlan first(from, {degrees, degrees});
  return {first, from == to ? first : ops::HarmonicPlan(to, {degrees, degrees})};
}

}  // namespace

SpectralConvS2Impl::SpectralConvS2Impl(SpectralConvS2Options options_)
    : options(std::move(options_)), plans_(plans_of(options)) {
  SpectralConvS2Impl::reset();
}

void SpectralConvS2Impl::reset() {
  const int64_t degrees = plans_.first.degrees();
  weight = register_parameter("weight", mixing_of(options, degrees).new_weight(1));
  if (options.bias()) {
    spectral_bias = register_parameter(
        "spectral_bias",
        at::zeros({1, options.in_channels(), degrees, degrees}, at::kComplexFloat));
  }
}

Tensor SpectralConvS2Impl::forward(const Tensor& x) {
  const auto& [from, to] = plans_;
  const MixingShape shape = mixing_of(options, from.degrees());
  shape.check(x, from, domain_);
  if (!spectral_bias.defined() && !domain_.is_split()) {
    return ops::spectral_conv(x, weight, from, to).to(x.scalar_type());
  }
  Tensor c = sht(x, from, domain_);
  if (spectral_bias.defined()) {
    const Tensor integrals = quadrature_s2(x.to(c10::toRealValueType(c.scalar_type())), from.grid(),
                                           /*normalize=*/false, domain_);
    c = c +
        domain_.part_of(spectral_bias, 2).to(c.scalar_type()) * integrals.unsqueeze(2).unsqueeze(3);
  }
  return inverse_sht(shape.mix(c, weight, domain_), to, domain_).to(x.scalar_type());
}

SpectralConvImpl::SpectralConvImpl(SpectralConvOptions options_) : options(std::move(options_)) {
  SpectralConvImpl::reset();
}

void SpectralConvImpl::reset() {
  TORCH_CHECK(options.operator_type() == "dhconv" || options.operator_type() == "diagonal",
              "SpectralConv: operator_type must be dhconv or diagonal, but is '",
              options.operator_type(), "'");
  TORCH_CHECK(options.forward_transform().degrees() == options.inverse_transform().degrees(),
              "SpectralConv: the transforms must have the same L, but have ",
              options.forward_transform().degrees(), " and ",
              options.inverse_transform().degrees());
  weight = register_parameter("weight", mixing_of(options).new_weight(options.gain()));
  if (options.bias()) {
    bias = register_parameter("bias", at::zeros({1, options.out_channels(), 1, 1}));
  }
}

SpectralConvOutput SpectralConvImpl::forward(const Tensor& x) {
  const MixingShape shape = mixing_of(options);
  const ops::HarmonicPlan& from = options.forward_transform();
  const ops::HarmonicPlan& to = options.inverse_transform();
  shape.check(x, from, domain_);
  const auto finished = [&](const Tensor& y) {
    return (bias.defined() ? y + bias : y).to(x.scalar_type());
  };
  const bool keeps_grid = from.grid() == to.grid();
  if (keeps_grid && shape.is_by_degree() && !domain_.is_split()) {
    return {finished(ops::spectral_conv(x, weight, from, to)), x};
  }
  const Tensor c = sht(x, from, domain_);
  return {finished(inverse_sht(shape.mix(c, weight, domain_), to, domain_)),
          keeps_grid ? x : inverse_sht(c, to, domain_).to(x.scalar_type())};
}

}  // namespace offgrid::nn
