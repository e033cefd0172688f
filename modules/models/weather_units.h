// What FourCastNet 3 and the SFNO share.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include <ATen/ATen.h>
#include <torch/nn/cloneable.h>

#include "offgrid/nn/module_tree.h"
#include "offgrid/nn/spectral.h"

#include "common/mix_channels.h"

namespace offgrid::models {

// A 1 x 1 convolution as a matrix product, so that it obeys libtorch's TF32 switch for those.
class PointwiseImpl : public torch::nn::Cloneable<PointwiseImpl> {
 public:
  PointwiseImpl(int64_t in, int64_t out, double gain, bool has_bias)
      : in_(in), out_(out), gain_(gain), has_bias_(has_bias) {
    PointwiseImpl::reset();
  }

  void reset() override {
    TORCH_CHECK(in_ > 0 && out_ > 0, "a linear map needs channels, but has ", in_, " and ", out_);
    weight_ = register_parameter(
        "weight", at::randn({out_, in_, 1, 1}) * std::sqrt(gain_ / static_cast<double>(in_)));
    bias_ = has_bias_ ? register_parameter("bias", at::zeros({out_})) : at::Tensor();
  }

  // `gains` [out, 1] scale the result's channels, which costs less in the weights.
  at::Tensor forward(const at::Tensor& x, const at::Tensor& gains = {}) {
    return forward_padded(x, gains).narrow(1, 0, out_).contiguous();
  }

  // Channels of zeros may follow the result's, and those of `x`. cuBLAS needs multiples of 8 for
  // its fast kernels. Where it is this call that pads x, it adds ones, which then carry the bias.
  at::Tensor forward_padded(const at::Tensor& x, const at::Tensor& gains = {}) {
    const bool pads = x.is_cuda() && std::min(in_, out_) >= 64;
    const auto missing = [&](int64_t channels) { return pads ? (8 - channels % 8) % 8 : 0; };
    at::Tensor cells = x.flatten(2);
    const auto scaled = [&](const at::Tensor& rows) {
      return gains.defined() ? rows * gains : rows;
    };
    at::Tensor matrix = scaled(weight_.flatten(1));
    at::Tensor bias = has_bias_ ? scaled(bias_.unsqueeze(1)) : at::Tensor();
    if (const int64_t added = missing(x.size(1)); added > 0) {
      cells = at::cat({cells, cells.new_ones({x.size(0), added, cells.size(2)})}, 1);
      matrix = has_bias_ ? at::cat({matrix, std::exchange(bias, {})}, 1) : matrix;
    }
    if (cells.size(1) > matrix.size(1) || missing(out_) > 0) {
      matrix = at::constant_pad_nd(matrix, {0, cells.size(1) - matrix.size(1), 0, missing(out_)});
      bias = bias.defined() ? at::constant_pad_nd(bias, {0, 0, 0, missing(out_)}) : bias;
    }
    return nn::mix_channels(matrix, cells, bias).unflatten(2, {x.size(2), x.size(3)});
  }

 private:
  int64_t in_;
  int64_t out_;
  double gain_;
  bool has_bias_;
  at::Tensor weight_;
  at::Tensor bias_;
};
TORCH_MODULE(Pointwise);

inline at::Tensor run_pointwise(const torch::nn::Module& root, const std::string& path,
                                const at::Tensor& x) {
  return nn::module_at<Pointwise>(root, path).forward(x);
}

inline at::Tensor activate(const std::string& name, const at::Tensor& x) {
  if (name == "gelu") {
    return at::gelu(x);
  }
  return name == "silu" ? at::silu(x) : at::relu(x);
}

// `fwd.0`, and `fwd.3` with this gain.
inline void add_mlp(torch::nn::Module& root, const std::string& path, int64_t in, int64_t out,
                    double ratio, double gain) {
  const auto hidden = static_cast<int64_t>(ratio * static_cast<double>(in));
  nn::add_module(root, path + ".fwd.0", Pointwise(in, hidden, 2, true).ptr());
  nn::add_module(root, path + ".fwd.3", Pointwise(hidden, out, gain, true).ptr());
}

inline at::Tensor run_mlp(const torch::nn::Module& root, const std::string& path,
                          const std::string& activation, const at::Tensor& x,
                          const at::Tensor& gains = {}) {
  const at::Tensor hidden = nn::module_at<Pointwise>(root, path + ".fwd.0").forward_padded(x);
  return nn::module_at<Pointwise>(root, path + ".fwd.3")
      .forward(activate(activation, hidden), gains);
}

// The transforms on a network's two grids.
struct WeatherPlans {
  ops::HarmonicPlan outer;
  ops::HarmonicPlan inner;

  // Checks the options that both networks have.
  template <class Config>
  static WeatherPlans of(std::string_view model, const Config& config) {
    const std::string& activation = config.activation_function;
    TORCH_CHECK(activation == "gelu" || activation == "silu" || activation == "relu", model,
                ": activation_function must be gelu, silu or relu, but is '", activation, "'");
    TORCH_CHECK(config.scale_factor > 0 && config.num_layers > 0, model,
                ": scale_factor and num_layers must be positive");
    const auto [nlat, nlon] = config.inp_shape;
    const ops::SphereGrid inner(nlat / config.scale_factor, nlon / config.scale_factor,
                                config.sht_grid_type);
    TORCH_CHECK(config.hard_thresholding_fraction <= 1, model,
                ": hard_thresholding_fraction must be at most 1, but is ",
                config.hard_thresholding_fraction);
    const auto degrees =
        static_cast<int64_t>(config.hard_thresholding_fraction *
                             static_cast<double>(std::min(inner.nlat(), inner.nlon() / 2 + 1)));
    return {ops::HarmonicPlan({nlat, nlon, config.model_grid_type}, {degrees, degrees}),
            ops::HarmonicPlan(inner, {degrees, degrees})};
  }
};

inline void check_weather_input(std::string_view model, const at::Tensor& x, int64_t channels,
                                nn::GridShape shape, const train::Domain& domain) {
  shape[0] = domain.share(shape[0]).size();
  TORCH_CHECK(
      x.dim() == 4 && x.size(1) == channels && x.size(2) == shape[0] && x.size(3) == shape[1],
      model, ": x must be [B, ", channels, ", ", shape[0], ", ", shape[1], "], but has shape ",
      x.sizes());
}

}  // namespace offgrid::models
