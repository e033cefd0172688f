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
  void to(at::Device device, bool non_blocking = false) override {
    torch::nn::Module::to(device, non_blocking);
  }
  void to(at::Device device, at::ScalarType dtype, bool non_blocking = false) override {
    to(device, non_blocking);
    to(dtype, non_blocking);
  }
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

struct SHTOptions {
  SHTOptions(int64_t nlat, int64_t nlon) : nlat_(nlat), nlon_(nlon) {}

  [[nodiscard]] ops::HarmonicPlan plan() const {
    return ops::HarmonicPlan({nlat(), nlon(), grid()}, {lmax(), mmax(), norm(), csphase()});
  }

  TORCH_ARG(int64_t, nlat);
  TORCH_ARG(int64_t, nlon);
  TORCH_ARG(ops::Latitudes, grid) = "equiangular";
  /// From here on, as in ops::HarmonicOptions.
  TORCH_ARG(std::optional<int64_t>, lmax);
  TORCH_ARG(std::optional<int64_t>, mmax);
  TORCH_ARG(std::string, norm) = "ortho";
  TORCH_ARG(bool, csphase) = true;
};

template <at::Tensor (*kTransform)(const at::Tensor&, const ops::HarmonicPlan&,
                                   const train::Domain&)>
class HarmonicLayer : public torch::nn::Cloneable<HarmonicLayer<kTransform>>,
                      public train::Splittable {
 public:
  explicit HarmonicLayer(const SHTOptions& options) : plan(options.plan()) {}
  HarmonicLayer(int64_t nlat, int64_t nlon) : HarmonicLayer(SHTOptions(nlat, nlon)) {}

  at::Tensor forward(const at::Tensor& x) { return kTransform(x, plan, domain_); }
  void reset() override {}
  void split(const train::Domain& domain) override { domain_ = domain; }

  ops::HarmonicPlan plan;

 private:
  train::Domain domain_;
};

using RealSHTImpl = HarmonicLayer<sht>;
using InverseRealSHTImpl = HarmonicLayer<inverse_sht>;
using RealVectorSHTImpl = HarmonicLayer<vector_sht>;
using InverseRealVectorSHTImpl = HarmonicLayer<inverse_vector_sht>;
TORCH_MODULE(RealSHT);
TORCH_MODULE(InverseRealSHT);
TORCH_MODULE(RealVectorSHT);
TORCH_MODULE(InverseRealVectorSHT);

struct SpectralConvS2Options {
  SpectralConvS2Options(GridShape in_shape, GridShape out_shape, int64_t in_channels,
                        int64_t out_channels)
      : in_shape_(in_shape),
        out_shape_(out_shape),
        in_channels_(in_channels),
        out_channels_(out_channels) {}

  TORCH_ARG(GridShape, in_shape);
  TORCH_ARG(GridShape, out_shape);
  TORCH_ARG(int64_t, in_channels);
  TORCH_ARG(int64_t, out_channels);
  TORCH_ARG(int64_t, num_groups) = 1;
  TORCH_ARG(ops::Latitudes, grid_in) = "equiangular";
  TORCH_ARG(ops::Latitudes, grid_out) = "equiangular";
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
  at::Tensor weight;
  at::Tensor spectral_bias;

 private:
  std::pair<ops::HarmonicPlan, ops::HarmonicPlan> plans_;
  train::Domain domain_;
};
TORCH_MODULE(SpectralConvS2);

struct SpectralConvOptions {
  /// The two plans must have the same L.
  SpectralConvOptions(ops::HarmonicPlan forward_transform, ops::HarmonicPlan inverse_transform,
                      int64_t in_channels, int64_t out_channels)
      : forward_transform_(std::move(forward_transform)),
        inverse_transform_(std::move(inverse_transform)),
        in_channels_(in_channels),
        out_channels_(out_channels) {}

  TORCH_ARG(ops::HarmonicPlan, forward_transform);
  TORCH_ARG(ops::HarmonicPlan, inverse_transform);
  TORCH_ARG(int64_t, in_channels);
  TORCH_ARG(int64_t, out_channels);
  TORCH_ARG(int64_t, num_groups) = 1;
  /// "dhconv", or "diagonal", which gives the weight a last axis for the order.
  TORCH_ARG(std::string, operator_type) = "dhconv";
  /// Only scales each channel, so the weight has no axis for the output.
  TORCH_ARG(bool, separable) = false;
  TORCH_ARG(bool, bias) = false;
  /// Of the first weights' variance.
  TORCH_ARG(double, gain) = 1;
};

struct SpectralConvOutput {
  at::Tensor y;
  at::Tensor residual;  ///< x on equal grids, and else its L degrees on the output's grid
};

/// makani's form of that layer. State: the complex `weight`, and the real `bias` [1, Cout, 1, 1].
class SpectralConvImpl : public ComplexModule<SpectralConvImpl>, public train::Splittable {
 public:
  explicit SpectralConvImpl(SpectralConvOptions options_);

  SpectralConvOutput forward(const at::Tensor& x);
  void reset() override;
  void split(const train::Domain& domain) override { domain_ = domain; }

  SpectralConvOptions options;
  at::Tensor weight;
  at::Tensor bias;

 private:
  train::Domain domain_;
};
TORCH_MODULE(SpectralConv);

}  // namespace offgrid::nn
