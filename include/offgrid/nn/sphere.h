// Layers on the sphere, under torch-harmonics' names. ops/disco.h and ops/sphere.h define what
// they compute. Only `weight` and `bias` are state: psi is neither cast, saved nor broadcast.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <utility>

#include <torch/arg.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

#include "offgrid/nn/bands.h"
#include "offgrid/ops/disco.h"
#include "offgrid/ops/sphere.h"

namespace offgrid::nn {

using GridShape = std::array<int64_t, 2>;  ///< nlat, nlon

/// For both DISCO convolutions. docs/sphere.md describes each basis and each normalisation.
struct DiscreteContinuousConvS2Options {
  DiscreteContinuousConvS2Options(int64_t in_channels, int64_t out_channels, GridShape in_shape,
                                  GridShape out_shape, ops::KernelShape kernel_shape = 3)
      : in_channels_(in_channels),
        out_channels_(out_channels),
        in_shape_(in_shape),
        out_shape_(out_shape),
        kernel_shape_(kernel_shape) {}

  /// @{
  /// The layer maps [B, in_channels, *in_shape] to [B, out_channels, *out_shape].
  TORCH_ARG(int64_t, in_channels);
  TORCH_ARG(int64_t, out_channels);
  TORCH_ARG(GridShape, in_shape);
  TORCH_ARG(GridShape, out_shape);
  /// @}
  /// @{
  /// The K functions of a filter, as ops::filter_basis takes them.
  TORCH_ARG(ops::KernelShape, kernel_shape);
  TORCH_ARG(std::string, basis_type) = "piecewise linear";
  /// @}
  /// As in ops::PsiOptions.
  TORCH_ARG(std::string, basis_norm_mode) = "nodal";
  /// It divides both numbers of channels. Channels mix only within their group.
  TORCH_ARG(int64_t, groups) = 1;
  /// @{
  /// Where the rows of the input and of the result lie.
  TORCH_ARG(ops::Latitudes, grid_in) = "equiangular";
  TORCH_ARG(ops::Latitudes, grid_out) = "equiangular";
  /// @}
  /// Add a learned number to each channel of the result.
  TORCH_ARG(bool, bias) = true;
  /// In radians. By default, the widest gap between the rows of the coarse grid.
  TORCH_ARG(std::optional<double>, theta_cutoff);
  /// Your own functions, in place of basis_type and kernel_shape.
  TORCH_ARG(std::shared_ptr<const ops::FilterBasis>, basis);
  /// Your own psi, in place of all the options that would build one.
  TORCH_ARG(std::optional<ops::Psi>, psi);
};

/// The transposed layer takes the same options.
using DiscreteContinuousConvTransposeS2Options = DiscreteContinuousConvS2Options;

/// What the two convolutions share.
template <class Derived, bool kTransposes>
class DiscoLayer : public torch::nn::Cloneable<Derived>, public train::Splittable {
 public:
  void reset() override;
  /// In place, draws the weight from N(0, 1 / (K in_channels / groups)), and zeroes the bias.
  void reset_parameters();
  /// From now on, the input and the result are this member's bands of latitude.
  void split(const train::Domain& domain) override;
  void pretty_print(std::ostream& stream) const override;

  /// That of the whole sphere, even in a split layer.
  [[nodiscard]] const ops::DiscoPlan& plan() const { return plan_; }

  DiscreteContinuousConvS2Options options;
  at::Tensor weight;  ///< [out_channels, in_channels / groups, K]
  at::Tensor bias;    ///< [out_channels], or undefined

 private:
  friend Derived;
  explicit DiscoLayer(DiscreteContinuousConvS2Options options_);

  [[nodiscard]] at::Tensor convolve(const at::Tensor& x) const;

  ops::DiscoPlan plan_;
  Band<ops::DiscoPlan> band_;
};

/// Convolves onto the same grid or a coarser one: nlon of the input is a multiple of the output's.
///
///     DiscreteContinuousConvS2 conv(DiscreteContinuousConvS2Options(8, 16, {181, 360}, {91, 180},
///     {3, 3})
///                                       .basis_type("morlet"));
///     at::Tensor y = conv(x);
class DiscreteContinuousConvS2Impl : public DiscoLayer<DiscreteContinuousConvS2Impl, false> {
 public:
  explicit DiscreteContinuousConvS2Impl(DiscreteContinuousConvS2Options options_)
      : DiscoLayer(std::move(options_)) {}

  /// [B, in_channels, *in_shape] -> [B, out_channels, *out_shape].
  at::Tensor forward(const at::Tensor& x) { return convolve(x); }
};
TORCH_MODULE(DiscreteContinuousConvS2);

/// Convolves onto the same grid or a finer one: nlon of the output is a multiple of the input's.
class DiscreteContinuousConvTransposeS2Impl
    : public DiscoLayer<DiscreteContinuousConvTransposeS2Impl, true> {
 public:
  explicit DiscreteContinuousConvTransposeS2Impl(DiscreteContinuousConvS2Options options_)
      : DiscoLayer(std::move(options_)) {}

  /// [B, in_channels, *in_shape] -> [B, out_channels, *out_shape].
  at::Tensor forward(const at::Tensor& x) { return convolve(x); }
};
TORCH_MODULE(DiscreteContinuousConvTransposeS2);

/// For ResampleS2.
struct ResampleS2Options {
  ResampleS2Options(int64_t nlat_in, int64_t nlon_in, int64_t nlat_out, int64_t nlon_out)
      : nlat_in_(nlat_in), nlon_in_(nlon_in), nlat_out_(nlat_out), nlon_out_(nlon_out) {}

  /// @{
  /// The rows and columns of the input's grid and of the result's, and where their rows lie.
  TORCH_ARG(int64_t, nlat_in);
  TORCH_ARG(int64_t, nlon_in);
  TORCH_ARG(int64_t, nlat_out);
  TORCH_ARG(int64_t, nlon_out);
  TORCH_ARG(ops::Latitudes, grid_in) = "equiangular";
  TORCH_ARG(ops::Latitudes, grid_out) = "equiangular";
  /// @}
  /// As in ops::resample_s2.
  TORCH_ARG(std::string, mode) = "bilinear";
};

/// [..., nlat_in, nlon_in] -> [..., nlat_out, nlon_out], by ops::resample_s2.
class ResampleS2Impl : public torch::nn::Cloneable<ResampleS2Impl>, public train::Splittable {
 public:
  /// Bilinear, between equiangular grids.
  ResampleS2Impl(int64_t nlat_in, int64_t nlon_in, int64_t nlat_out, int64_t nlon_out)
      : ResampleS2Impl(ResampleS2Options(nlat_in, nlon_in, nlat_out, nlon_out)) {}
  explicit ResampleS2Impl(ResampleS2Options options_);

  /// If the grids are equal, the result is `x` itself.
  at::Tensor forward(const at::Tensor& x);

  void reset() override {}
  void split(const train::Domain& domain) override;
  void pretty_print(std::ostream& stream) const override;

  ResampleS2Options options;

 private:
  ops::ResamplePlan plan_;
  Band<ops::ResamplePlan> band_;
};
TORCH_MODULE(ResampleS2);

/// For QuadratureS2.
struct QuadratureS2Options {
  explicit QuadratureS2Options(GridShape img_shape) : img_shape_(img_shape) {}

  /// @{
  /// The grid's rows and columns, and the rule that places and weighs the rows.
  TORCH_ARG(GridShape, img_shape);
  TORCH_ARG(ops::Latitudes, grid) = "equiangular";
  /// @}
  /// Gives the mean over the sphere, and not the integral.
  TORCH_ARG(bool, normalize) = false;
};

/// [..., nlat, nlon] -> [...], by ops::quadrature_s2.
class QuadratureS2Impl : public torch::nn::Cloneable<QuadratureS2Impl>, public train::Splittable {
 public:
  /// The integral on an equiangular grid.
  QuadratureS2Impl(int64_t nlat, int64_t nlon)
      : QuadratureS2Impl(QuadratureS2Options(GridShape{nlat, nlon})) {}
  explicit QuadratureS2Impl(QuadratureS2Options options_);

  /// On the unit sphere, so a field of ones gives 4 pi, or 1 with `normalize`.
  at::Tensor forward(const at::Tensor& x);

  void reset() override {}
  void split(const train::Domain& domain) override { domain_ = domain; }
  void pretty_print(std::ostream& stream) const override;

  QuadratureS2Options options;

 private:
  ops::SphereGrid grid_;
  train::Domain domain_;
};
TORCH_MODULE(QuadratureS2);

}  // namespace offgrid::nn
