// Spherical harmonic transforms as modules, and spectral convolutions. The transforms have no
// state.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "offgrid/nn/sphere.h"
#include "offgrid/ops/harmonics.h"

namespace offgrid::nn {

/// A module whose complex tensors stay complex under to(dtype): complex128 for float64, and
/// complex64 for any narrower type. libtorch would drop their imaginary parts.
template <class Derived>
class ComplexModule : public torch::nn::Cloneable<Derived> {
 public:
  /// As in torch::nn::Module.
  void to(at::Device device, bool non_blocking = false) override {
    torch::nn::Module::to(device, non_blocking);
  }
  /// Moves, and then casts.
  void to(at::Device device, at::ScalarType dtype, bool non_blocking = false) override {
    to(device, non_blocking);
    to(dtype, non_blocking);
  }
  /// The integer tensors of this module keep their dtype too.
  void to(at::ScalarType dtype, bool non_blocking = false) override {
    const at::ScalarType real = c10::toRealValueType(dtype);
    for (const auto& child : this->children()) {
      child->to(dtype, non_blocking);
    }
    for (const auto& tensors :
         {this->parameters(/*recurse=*/false), this->buffers(/*recurse=*/false)}) {
      for (const at::Tensor& tensor : tensors) {
        if (tensor.is_complex()) {
          tensor.set_data(tensor.to(real == at::kDouble ? at::kComplexDouble : at::kComplexFloat));
        } else if (tensor.is_floating_point()) {
          tensor.set_data(tensor.to(real));
        }
      }
    }
  }
};

/// For RealSHT, RealVectorSHT and their inverses.
struct SHTOptions {
  SHTOptions(int64_t nlat, int64_t nlon) : nlat_(nlat), nlon_(nlon) {}

  /// Builds the plan that these options describe.
  [[nodiscard]] ops::HarmonicPlan plan() const {
    return ops::HarmonicPlan({nlat(), nlon(), grid()}, {lmax(), mmax(), norm(), csphase()});
  }

  /// @{
  /// The arguments of an ops::SphereGrid: its rows, its columns, and where the rows lie.
  TORCH_ARG(int64_t, nlat);
  TORCH_ARG(int64_t, nlon);
  TORCH_ARG(ops::Latitudes, grid) = "equiangular";
  /// @}
  /// @{
  /// As in ops::HarmonicOptions.
  TORCH_ARG(std::optional<int64_t>, lmax);
  TORCH_ARG(std::optional<int64_t>, mmax);
  TORCH_ARG(std::string, norm) = "ortho";
  TORCH_ARG(bool, csphase) = true;
  /// @}
};

/// One of the four transforms, with its plan.
template <at::Tensor (*kTransform)(const at::Tensor&, const ops::HarmonicPlan&,
                                   const train::Domain&)>
class HarmonicLayer : public torch::nn::Cloneable<HarmonicLayer<kTransform>>,
                      public train::Splittable {
 public:
  explicit HarmonicLayer(const SHTOptions& options) : plan(options.plan()) {}
  /// On an equiangular grid, with the default options.
  HarmonicLayer(int64_t nlat, int64_t nlon) : HarmonicLayer(SHTOptions(nlat, nlon)) {}

  /// The shapes are those of the function in ops/harmonics.h.
  at::Tensor forward(const at::Tensor& x) { return kTransform(x, plan, domain_); }
  void reset() override {}
  void split(const train::Domain& domain) override { domain_ = domain; }

  ops::HarmonicPlan plan;  ///< its `degrees()` is L

 private:
  train::Domain domain_;
};

/// @{
/// ops::sht, ops::vector_sht and their inverses as modules.
using RealSHTImpl = HarmonicLayer<sht>;
using InverseRealSHTImpl = HarmonicLayer<inverse_sht>;
using RealVectorSHTImpl = HarmonicLayer<vector_sht>;
using InverseRealVectorSHTImpl = HarmonicLayer<inverse_vector_sht>;
/// @}
TORCH_MODULE(RealSHT);
TORCH_MODULE(InverseRealSHT);
TORCH_MODULE(RealVectorSHT);
TORCH_MODULE(InverseRealVectorSHT);

/// For SpectralConvS2.
struct SpectralConvS2Options {
  SpectralConvS2Options(GridShape in_shape, GridShape out_shape, int64_t in_channels,
                        int64_t out_channels)
      : in_shape_(in_shape),
        out_shape_(out_shape),
        in_channels_(in_channels),
        out_channels_(out_channels) {}

  /// @{
  /// The layer maps [B, in_channels, *in_shape] to [B, out_channels, *out_shape].
  TORCH_ARG(GridShape, in_shape);
  TORCH_ARG(GridShape, out_shape);
  TORCH_ARG(int64_t, in_channels);
  TORCH_ARG(int64_t, out_channels);
  /// @}
  /// G, which divides both numbers of channels. Channels mix only within their group.
  TORCH_ARG(int64_t, num_groups) = 1;
  /// @{
  /// Where the rows of the input and of the result lie.
  TORCH_ARG(ops::Latitudes, grid_in) = "equiangular";
  TORCH_ARG(ops::Latitudes, grid_out) = "equiangular";
  /// @}
  /// Adds `spectral_bias`, times each channel's integral, to the input's coefficients.
  TORCH_ARG(bool, bias) = false;
};

/// torch-harmonics' layer, which mixes the channels of each degree by a matrix of its own. L is the
/// smaller of the two grids' defaults. State, both complex: `weight` [G, Cin / G, Cout / G, L], and
/// `spectral_bias` [1, Cin, L, L].
class SpectralConvS2Impl : public ComplexModule<SpectralConvS2Impl>, public train::Splittable {
 public:
  explicit SpectralConvS2Impl(SpectralConvS2Options options_);

  /// [B, Cin, *in_shape] to [B, Cout, *out_shape], in x's dtype. It computes in float32 or float64.
  at::Tensor forward(const at::Tensor& x);
  void reset() override;
  void split(const train::Domain& domain) override { domain_ = domain; }

  SpectralConvS2Options options;
  at::Tensor weight;         ///< complex [G, Cin / G, Cout / G, L]
  at::Tensor spectral_bias;  ///< complex [1, Cin, L, L], or undefined

 private:
  std::pair<ops::HarmonicPlan, ops::HarmonicPlan> plans_;
  train::Domain domain_;
};
TORCH_MODULE(SpectralConvS2);

/// For SpectralConv.
struct SpectralConvOptions {
  /// The two plans must have the same L.
  SpectralConvOptions(ops::HarmonicPlan forward_transform, ops::HarmonicPlan inverse_transform,
                      int64_t in_channels, int64_t out_channels)
      : forward_transform_(std::move(forward_transform)),
        inverse_transform_(std::move(inverse_transform)),
        in_channels_(in_channels),
        out_channels_(out_channels) {}

  /// @{
  /// The layer maps in_channels on the first plan's grid to out_channels on the second's.
  TORCH_ARG(ops::HarmonicPlan, forward_transform);
  TORCH_ARG(ops::HarmonicPlan, inverse_transform);
  TORCH_ARG(int64_t, in_channels);
  TORCH_ARG(int64_t, out_channels);
  /// @}
  /// It divides both numbers of channels. Channels mix only within their group.
  TORCH_ARG(int64_t, num_groups) = 1;
  /// "dhconv", or "diagonal", which gives the weight a last axis for the order.
  TORCH_ARG(std::string, operator_type) = "dhconv";
  /// Only scales each channel, so the weight has no axis for the output.
  TORCH_ARG(bool, separable) = false;
  /// Add a learned number to each channel of the result.
  TORCH_ARG(bool, bias) = false;
  /// Of the first weights' variance.
  TORCH_ARG(double, gain) = 1;
};

/// The result, and the input as a skip connection around the layer needs it.
struct SpectralConvOutput {
  at::Tensor y;         ///< [B, out_channels, nlat, nlon], on the output's grid
  at::Tensor residual;  ///< x on equal grids, and else its L degrees on the output's grid
};

/// makani's form of that layer. State: the complex `weight`, and the real `bias` [1, Cout, 1, 1].
class SpectralConvImpl : public ComplexModule<SpectralConvImpl>, public train::Splittable {
 public:
  explicit SpectralConvImpl(SpectralConvOptions options_);

  /// `x` is [B, in_channels, nlat, nlon], on the grid of `forward_transform`.
  SpectralConvOutput forward(const at::Tensor& x);
  void reset() override;
  void split(const train::Domain& domain) override { domain_ = domain; }

  SpectralConvOptions options;
  at::Tensor weight;  ///< complex; its axes depend on `operator_type` and `separable`
  at::Tensor bias;    ///< [1, Cout, 1, 1], or undefined

 private:
  train::Domain domain_;
};
TORCH_MODULE(SpectralConv);

}  // namespace offgrid::nn
