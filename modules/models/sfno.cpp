#include "offgrid/models/sfno.h"

#include <utility>

#include <torch/nn/modules/instancenorm.h>

#include "weather_units.h"

namespace offgrid::models {
namespace {

using at::Tensor;

// The moments are added in float64, where a large mean does not swamp the variance.
Tensor norm_over_bands(const torch::nn::InstanceNorm2dImpl& norm, const Tensor& x, int64_t nlat,
                       const train::Domain& domain) {
  const Tensor wide = x.to(at::promote_types(x.scalar_type(), at::kFloat));
  const auto [own_variance, own_mean] =
      at::var_mean(wide, {2, 3}, /*unbiased=*/false, /*keepdim=*/true);
  const Tensor centre = own_mean.to(at::kDouble);
  const std::vector<Tensor> moments =
      domain
          .all_reduce(at::stack({centre, own_variance + centre.square()}) *
                      (static_cast<double>(x.size(2)) / static_cast<double>(nlat)))
          .unbind();
  const Tensor gain =
      norm.weight.view({-1, 1, 1}) *
      ((moments[1] - moments[0].square()).clamp_min(0) + norm.options.eps()).rsqrt();
  return ((wide - moments[0].to(wide.dtype())) * gain.to(wide.dtype()) + norm.bias.view({-1, 1, 1}))
      .to(x.dtype());
}

}  // namespace

SFNOImpl::SFNOImpl(SFNOConfig config_) : config(std::move(config_)) { SFNOImpl::reset(); }

void SFNOImpl::reset() {
  TORCH_CHECK(config.normalization_layer == "instance_norm" || config.normalization_layer == "none",
              "SFNO: normalization_layer must be instance_norm or none, but is '",
              config.normalization_layer, "'");
  TORCH_CHECK(config.pos_embed == "direct" || config.pos_embed == "none",
              "SFNO: pos_embed must be direct or none, but is '", config.pos_embed, "'");
  const WeatherPlans plans = WeatherPlans::of("SFNO", config);
  const int64_t width = config.embed_dim;
  const auto add = [&](const std::string& path, const auto& module) {
    nn::add_module(*this, path, module.ptr());
  };
  add("encoder.fwd.0", Pointwise(config.inp_chans, width, 2, true));
  add("encoder.fwd.2", Pointwise(width, width, 1, false));
  if (config.pos_embed == "direct") {
    pos_embed = register_parameter(
        "pos_embed", 0.02 * at::randn({1, width, config.inp_shape[0], config.inp_shape[1]}));
  }
  for (int64_t i = 0; i < config.num_layers; ++i) {
    const std::string block = c10::str("blocks.", i, ".");
    add(block + "filter.filter",
        nn::SpectralConv(nn::SpectralConvOptions(
                             i == 0 ? plans.outer : plans.inner,
                             i + 1 == config.num_layers ? plans.outer : plans.inner, width, width)
                             .operator_type(config.operator_type)
                             .separable(config.separable)
                             .bias(config.bias)
                             .gain(2)));
    add_mlp(*this, block + "mlp", width, width, config.mlp_ratio, 0.5);
    add(block + "outer_skip", Pointwise(width, width, 0.5, false));
    if (config.normalization_layer != "none") {
      for (const char* name : {"norm0", "norm1"}) {
        add(block + name, torch::nn::InstanceNorm2d(
                              torch::nn::InstanceNorm2dOptions(width).affine(true).eps(1e-6)));
      }
    }
  }
  add("decoder.fwd.0", Pointwise(width, width, 2, true));
  add("decoder.fwd.2", Pointwise(width, config.out_chans, config.big_skip ? 0.5 : 1, false));
  if (config.big_skip) {
    add("residual_transform", Pointwise(config.inp_chans, config.out_chans, 0.5, false));
  }
}

void SFNOImpl::split(const train::Domain& domain) {
  const int64_t rows = config.inp_shape[0] / config.scale_factor;
  TORCH_CHECK(rows >= domain.size(), "SFNO: a grid of ", rows, " latitudes cannot be split among ",
              domain.size(), " processes");
  domain_ = domain;
}

Tensor SFNOImpl::forward(const Tensor& x) {
  check_weather_input("SFNO", x, config.inp_chans, config.inp_shape, domain_);
  const std::string& activation = config.activation_function;
  const auto coder = [&](const std::string& name, const Tensor& in) {
    return run_pointwise(*this, name + ".fwd.2",
                         activate(activation, run_pointwise(*this, name + ".fwd.0", in)));
  };
  Tensor z = coder("encoder", x);
  z = pos_embed.defined() ? z + domain_.part_of(pos_embed, 2).to(z.scalar_type()) : z;
  for (int64_t i = 0; i < config.num_layers; ++i) {
    const Module& block = nn::module_at(*this, c10::str("blocks.", i));
    const auto norm = [&](const char* name, const Tensor& in) {
      // libtorch's norm refuses an empty batch.
      if (config.normalization_layer == "none" || in.size(0) == 0) {
        return in;
      }
      auto& layer = nn::module_at<torch::nn::InstanceNorm2d>(block, name);
      const int64_t nlat =
          config.inp_shape[0] / (i + 1 == config.num_layers ? 1 : config.scale_factor);
      return domain_.is_split() ? norm_over_bands(layer, in, nlat, domain_) : layer.forward(in);
    };
    const auto [filtered, residual] =
        nn::module_at<nn::SpectralConv>(block, "filter.filter").forward(z);
    z = norm("norm1",
             run_mlp(block, "mlp", activation, activate(activation, norm("norm0", filtered)))) +
        run_pointwise(block, "outer_skip", residual);
  }
  const Tensor y = coder("decoder", z);
  return config.big_skip ? y + run_pointwise(*this, "residual_transform", x) : y;
}

}  // namespace offgrid::models
