#include "offgrid/nn/ensemble.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <numbers>

#include <ATen/ATen.h>
#include <c10/util/hash.h>

#include "offgrid/ops/crps.h"

namespace offgrid::nn {
namespace {

using at::Tensor;

void check_ensemble(std::string_view name, const Tensor& forecasts, const Tensor& observations,
                    const ops::SphereGrid& grid, const train::Domain& domain) {
  const int64_t rows = domain.share(grid.nlat()).size();
  TORCH_CHECK(forecasts.dim() == 5 && forecasts.size(1) > 0 && forecasts.size(3) == rows &&
                  forecasts.size(4) == grid.nlon() &&
                  forecasts.select(1, 0).sizes() == observations.sizes(),
              name, ": forecasts must be [B, E, C, ", rows, ", ", grid.nlon(),
              "] and observations the same without E, but they have the shapes ", forecasts.sizes(),
              " and ", observations.sizes());
}

double alpha_of(const CRPSOptions& options) {
  TORCH_CHECK(options.crps_type() == "skillspread" || options.crps_type() == "cdf",
              "crps: crps_type must be skillspread or cdf, but is '", options.crps_type(), "'");
  return options.crps_type() == "cdf" ? 0 : options.alpha();
}

// [C, 1, 1].
Tensor for_each_channel(const char* name, const std::vector<double>& values, int64_t channels) {
  TORCH_CHECK(
      (values.size() == 1 || std::ssize(values) == channels) && std::ranges::min(values) >= 0,
      "DiffusionNoiseS2: ", name, " must be one number, or one for each of the ", channels,
      " channels, and not negative, but is ", at::ArrayRef(values));
  return at::tensor(values, at::kDouble).expand({channels}).reshape({-1, 1, 1});
}

ops::HarmonicPlan noise_plan(const DiffusionNoiseS2Options& options) {
  return ops::HarmonicPlan({options.img_shape()[0], options.img_shape()[1], options.grid_type()},
                           {options.lmax(), options.lmax()});
}

// From a generator of its own, so that the default one is left alone.
Tensor seeded_draw(const Tensor& like, int64_t seed, int64_t number) {
  at::Generator usual = at::globalContext().defaultGenerator(like.device());
  const std::scoped_lock lock(usual.mutex());
  at::Generator own = usual.clone();
  own.set_current_seed(c10::twang_mix64(c10::twang_mix64(seed) + number));
  return at::view_as_complex(at::empty_like(at::view_as_real(like)).normal_(0, 1, own));
}

}  // namespace

ops::SphereGrid averaging_grid(GridShape shape, std::string_view grid_type) {
  const auto [nlat, nlon] = shape;
  if (grid_type == "legendre-gauss" || grid_type == "clenshaw-curtiss") {
    return {nlat, nlon, grid_type == "legendre-gauss" ? grid_type : "equiangular"};
  }
  TORCH_CHECK(
      grid_type == "equiangular" || grid_type == "weatherbench2",
      "averaging_grid: grid_type must be legendre-gauss, clenshaw-curtiss, weatherbench2 or "
      "equiangular, but is '",
      grid_type, "'");
  const Tensor theta = ops::SphereGrid(nlat, nlon).colatitudes();
  return {nlat, nlon,
          grid_type == "weatherbench2"
              ? ops::Latitudes(theta)
              : ops::Latitudes(theta, 2 * theta.sin() / theta.sin().sum())};
}

Tensor crps(const Tensor& forecasts, const Tensor& observations, const ops::SphereGrid& grid,
            const CRPSOptions& options, const std::optional<Tensor>& spatial_weights,
            const train::Domain& domain) {
  check_ensemble("crps", forecasts, observations, grid, domain);
  Tensor scores = ops::pointwise_crps(forecasts, observations, alpha_of(options));
  if (spatial_weights.has_value() && spatial_weights->defined()) {
    TORCH_CHECK(spatial_weights->sizes() == observations.sizes(),
                "crps: spatial_weights must have shape ", observations.sizes(), ", but have shape ",
                spatial_weights->sizes());
    scores = scores * *spatial_weights;
  }
  return quadrature_s2(scores, grid, /*normalize=*/true, domain);
}

ops::HarmonicPlan spectral_crps_plan(const ops::SphereGrid& grid, std::optional<int64_t> lmax) {
  const int64_t rows = grid.kind() == "legendre-gauss" ? grid.nlat() - 1 : (grid.nlat() - 1) / 2;
  const int64_t degrees = std::min({lmax.value_or(rows), rows, grid.nlon() / 2});
  return ops::HarmonicPlan(grid, {degrees, degrees});
}

Tensor spectral_crps(const Tensor& forecasts, const Tensor& observations,
                     const ops::HarmonicPlan& plan, const CRPSOptions& options,
                     const train::Domain& domain) {
  check_ensemble("spectral_crps", forecasts, observations, plan.grid(), domain);
  const Tensor members = sht(forecasts, plan, domain).abs();
  const Tensor scores =
      ops::pointwise_crps(members, sht(observations, plan, domain).abs(), alpha_of(options));
  return domain.all_reduce(2 * scores.sum({2, 3}) - scores.select(3, 0).sum(2)) /
         std::pow(4 * std::numbers::pi, 1.5);
}

EnsembleScores ensemble_scores(const Tensor& forecasts, const Tensor& observations,
                               const ops::SphereGrid& grid,
                               const std::optional<Tensor>& climatology,
                               const train::Domain& domain) {
  check_ensemble("ensemble_scores", forecasts, observations, grid, domain);
  const int64_t members = forecasts.size(1);
  TORCH_CHECK(members > 1, "ensemble_scores: one member has no spread");
  const auto mean_of = [&](const Tensor& field) {
    return quadrature_s2(field, grid, /*normalize=*/true, domain);
  };
  const Tensor x = forecasts.to(at::promote_types(forecasts.scalar_type(), at::kFloat));
  const Tensor y = observations.to(x.scalar_type());
  const Tensor centre = x.mean(1);
  const Tensor error = mean_of((centre - y).square());
  const Tensor variance = mean_of(x.var(1));
  const Tensor ranks = (x <= y.unsqueeze(1)).sum(1);
  std::vector<Tensor> bins;
  for (int64_t rank = 0; rank <= members; ++rank) {
    bins.push_back(at::where(error.isnan(), error, mean_of((ranks == rank).to(x.scalar_type()))));
  }
  // makani's floors are absolute, which spoils the scores of a field in small units.
  const Tensor skill = at::maximum(error - variance / members, 1e-6 * variance);
  EnsembleScores scores{.rmse = error.sqrt(),
                        .spread = variance.sqrt(),
                        .ssr = at::where(skill == 0, 0, variance / skill).sqrt(),
                        .rank_histogram = at::stack(bins, 2)};
  if (climatology.has_value() && climatology->defined()) {
    TORCH_CHECK(climatology->sizes() == y.sizes().slice(1),
                "ensemble_scores: climatology must have shape ", y.sizes().slice(1),
                ", but has shape ", climatology->sizes());
    const Tensor a = centre - *climatology;
    const Tensor b = y - *climatology;
    const Tensor norms = mean_of(a.square()).sqrt() * mean_of(b.square()).sqrt();
    scores.acc = at::where(norms == 0, 0, mean_of(a * b) / norms);
  }
  return scores;
}

// In float64, since the hour angle is millions of degrees.
Tensor cos_zenith_angle(const Tensor& seconds, const Tensor& latitudes, const Tensor& longitudes) {
  constexpr double kNoonOf2000 = 946'728'000;
  TORCH_CHECK(seconds.dim() == 1 && latitudes.dim() == 1 && longitudes.dim() == 1,
              "cos_zenith_angle: seconds, latitudes and longitudes must each be 1-D");
  TORCH_CHECK(!seconds.is_floating_point() || seconds.scalar_type() == at::kDouble,
              "cos_zenith_angle: seconds must be integers or float64, since ",
              seconds.scalar_type(), " rounds them to minutes or worse");
  const Tensor days = (seconds.to(at::kDouble).view({-1, 1, 1}) - kNoonOf2000) / 86'400;
  const Tensor centuries = days / 36'525;
  const Tensor anomaly = (357.5291 + 35'999.0503 * centuries).deg2rad();
  const Tensor tilt = (23.439279 - 0.01301 * centuries).deg2rad();
  const Tensor sun =
      (280.46645 + 36'000.76983 * centuries + (1.9146 - 0.004817 * centuries) * anomaly.sin() +
       0.019993 * (2 * anomaly).sin() + 0.00029 * (3 * anomaly).sin())
          .deg2rad();
  const Tensor hour = (280.460618 + 360.985647366 * days + longitudes.to(at::kDouble)).deg2rad();
  const Tensor north = latitudes.to(at::kDouble).deg2rad().unsqueeze(1);
  return north.cos() * (hour.cos() * sun.cos() + hour.sin() * tilt.cos() * sun.sin()) +
         north.sin() * (tilt.sin() * sun.sin());
}

DiffusionNoiseS2Impl::DiffusionNoiseS2Impl(DiffusionNoiseS2Options options_)
    : options(std::move(options_)), plan_(noise_plan(options)) {
  DiffusionNoiseS2Impl::reset();
}

void DiffusionNoiseS2Impl::reset() {
  const int64_t channels = options.num_channels();
  const int64_t degrees = plan_.degrees();
  TORCH_CHECK(options.batch_size() > 0 && channels > 0 && degrees > 1,
              "DiffusionNoiseS2: batch_size and num_channels must be positive, and L at least 2");
  const Tensor l = at::arange(degrees, at::kDouble).unsqueeze(1);
  const Tensor power = (-for_each_channel("kT", options.kT(), channels) * l * (l + 1)).exp();
  const Tensor total = ((2 * l + 1) * power).slice(1, 1).sum(1, /*keepdim=*/true);
  amplitudes_ = options.sigma() * (2 * std::numbers::pi * power / total).sqrt();
  TORCH_CHECK(amplitudes_.isfinite().all().item<bool>(),
              "DiffusionNoiseS2: kT leaves no power above degree 0");
  memories_ = (-for_each_channel("lambd", options.lambd(), channels)).exp();
  coefficients = register_buffer(
      "coefficients",
      at::zeros({options.batch_size(), channels, degrees, degrees}, at::kComplexFloat));
  const int64_t seed = options.seed().value_or(at::empty({}, at::kLong).random_().item<int64_t>());
  position = register_buffer("position", at::tensor({seed, int64_t{0}, int64_t{0}}));
}

void DiffusionNoiseS2Impl::restart() {
  coefficients.zero_();
  position[2].zero_();
}

Tensor DiffusionNoiseS2Impl::forward(const std::optional<Tensor>& draw) {
  const at::NoGradGuard no_gradient;
  const Tensor known = position.cpu();
  domain_.check_same(position,
                     "DiffusionNoiseS2: the members of a domain need the same seed and steps");
  const auto* const numbers = known.const_data_ptr<int64_t>();
  const Tensor eta = draw.has_value() ? *draw : seeded_draw(coefficients, numbers[0], numbers[1]);
  TORCH_CHECK(eta.is_complex() && eta.sizes() == coefficients.sizes(),
              "DiffusionNoiseS2: draw must be complex, ", coefficients.sizes(), ", but is ",
              eta.scalar_type(), " ", eta.sizes());
  const Tensor memory = numbers[2] > 0 ? memories_ : at::zeros_like(memories_);
  const Tensor fresh = (1 - memory.square()).sqrt() * amplitudes_ * (options.reflect() ? -1 : 1);
  const at::TensorOptions real = at::view_as_real(coefficients).options();
  coefficients.mul_(memory.to(real)).add_(eta * fresh.to(real));
  position.slice(0, 1).add_(1);
  return domain_.part_of(ops::inverse_sht(coefficients, plan_), -2);
}

}  // namespace offgrid::nn
