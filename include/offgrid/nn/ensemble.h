// Losses, scores and inputs of ensemble weather models, with makani's definitions. Forecasts are
// [B, E, C, nlat, nlon], observations [B, C, nlat, nlon], and results [B, C], in float32 or wider.
// In a split `domain`, the inputs are this member's band of latitudes, and the results are whole.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "offgrid/nn/spectral.h"

namespace offgrid::nn {

/// The grid over which makani averages for a `grid_type`. "legendre-gauss" is that grid.
/// "clenshaw-curtiss", "weatherbench2" and "equiangular" all have equiangular rows, weighted by
/// that rule, by their area, and by the sine of their colatitude.
ops::SphereGrid averaging_grid(GridShape shape, std::string_view grid_type);

/// Which estimate of the score `crps` and `spectral_crps` take.
struct CRPSOptions {
  /// "skillspread", or "cdf", which is the same with an alpha of 0.
  TORCH_ARG(std::string, crps_type) = "skillspread";
  /// See ops::pointwise_crps.
  TORCH_ARG(double, alpha) = 1;
};

/// The mean over the grid of ops::pointwise_crps, times `spatial_weights` if they are given, which
/// are shaped like the observations. A missing observation counts as 0, with its full weight.
at::Tensor crps(const at::Tensor& forecasts, const at::Tensor& observations,
                const ops::SphereGrid& grid, const CRPSOptions& options = {},
                const std::optional<at::Tensor>& spatial_weights = std::nullopt,
                const train::Domain& domain = {});

/// The plan that makani uses for spectral_crps on an "equiangular" or a "legendre-gauss" grid.
ops::HarmonicPlan spectral_crps_plan(const ops::SphereGrid& grid,
                                     std::optional<int64_t> lmax = std::nullopt);

/// The sum of ops::pointwise_crps between the magnitudes of the coefficients, counting those with
/// m > 0 twice, over (4 pi)^1.5. An observation with a missing cell has no spectrum, and gives 0.
at::Tensor spectral_crps(const at::Tensor& forecasts, const at::Tensor& observations,
                         const ops::HarmonicPlan& plan, const CRPSOptions& options = {},
                         const train::Domain& domain = {});

/// Over the sphere, for each sample and channel.
struct EnsembleScores {
  at::Tensor rmse;    ///< of the members' mean
  at::Tensor spread;  ///< the root of the mean of their unbiased variance
  at::Tensor ssr;     ///< spread over skill, corrected for the ensemble's size; at most 1000
  at::Tensor acc;     ///< the anomaly correlation of their mean; undefined without a climatology
  /// [B, C, E + 1]: bin r is the share of the sphere where r members are at most the observation.
  at::Tensor rank_histogram;
};

/// For two members or more. `climatology` is [C, nlat, nlon]. A NaN makes each score that reads it
/// NaN.
EnsembleScores ensemble_scores(const at::Tensor& forecasts, const at::Tensor& observations,
                               const ops::SphereGrid& grid,
                               const std::optional<at::Tensor>& climatology = std::nullopt,
                               const train::Domain& domain = {});

/// The cosine of the sun's angle from the zenith, negative at night: float64 [T, nlat, nlon], for
/// Unix `seconds` [T], and `latitudes` and `longitudes` in degrees north and east.
at::Tensor cos_zenith_angle(const at::Tensor& seconds, const at::Tensor& latitudes,
                            const at::Tensor& longitudes);

/// For DiffusionNoiseS2.
struct DiffusionNoiseS2Options {
  DiffusionNoiseS2Options(GridShape img_shape, int64_t batch_size, int64_t num_channels)
      : img_shape_(img_shape), batch_size_(batch_size), num_channels_(num_channels) {}

  /// @{
  /// A step gives [batch_size, num_channels, *img_shape].
  TORCH_ARG(GridShape, img_shape);
  TORCH_ARG(int64_t, batch_size);
  TORCH_ARG(int64_t, num_channels);
  /// @}
  /// The noise is in proportion to this.
  TORCH_ARG(double, sigma) = 1;
  /// The power at degree l falls as exp(-kT l (l + 1)). One number, or one for each channel.
  TORCH_ARG(std::vector<double>, kT) = { 0.00308 };  // NOLINT(readability-identifier-naming)
  /// Each step keeps exp(-lambd) of the last. Likewise.
  TORCH_ARG(std::vector<double>, lambd) = { 1.0 };
  /// Where the rows of the result lie.
  TORCH_ARG(ops::Latitudes, grid_type) = "equiangular";
  /// The published FourCastNet 3 needs 721.
  TORCH_ARG(std::optional<int64_t>, lmax);
  /// Negates every draw, for a pair of members with opposite noise.
  TORCH_ARG(bool, reflect) = false;
  /// By default it is drawn from libtorch's generator. Loaded weights and clones keep their own,
  /// and DataParallel::broadcast gives every process rank 0's, so keep the module outside the
  /// model.
  TORCH_ARG(std::optional<int64_t>, seed);
};

/// Noise that is correlated in space and in time. Its variance at the poles is half that at the
/// equator, as in makani. State: the buffers `coefficients`, and `position`, which holds the seed,
/// the draws so far and the steps since a restart. So saving its weights saves the whole process.
class DiffusionNoiseS2Impl : public ComplexModule<DiffusionNoiseS2Impl>, public train::Splittable {
 public:
  explicit DiffusionNoiseS2Impl(DiffusionNoiseS2Options options_);

  /// Takes a step, and returns [batch_size, num_channels, nlat, nlon]. `draw` is complex
  /// [batch_size, num_channels, L, L] with standard normal parts, in place of the module's own. It
  /// waits for the device.
  at::Tensor forward(const std::optional<at::Tensor>& draw = std::nullopt);

  /// The next step starts a new sequence, with further draws.
  void restart();
  void reset() override;
  /// Each member keeps the whole state, so all need the same seed.
  void split(const train::Domain& domain) override { domain_ = domain; }

  DiffusionNoiseS2Options options;
  at::Tensor coefficients;  ///< complex: the spectrum of the last step
  at::Tensor position;      ///< the seed, the draws so far, and the steps since a restart

 private:
  ops::HarmonicPlan plan_;
  train::Domain domain_;
  at::Tensor amplitudes_;  // float64 [C, L, 1], on the CPU
  at::Tensor memories_;    // likewise, [C, 1, 1]
};
TORCH_MODULE(DiffusionNoiseS2);

}  // namespace offgrid::nn
