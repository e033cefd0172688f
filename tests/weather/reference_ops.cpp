// From the weather models' reference files to calls.
#include "offgrid/models/fourcastnet3.h"
#include "offgrid/models/sfno.h"
#include "offgrid/nn/ensemble.h"
#include "offgrid/nn/sphere_attention.h"

#include "sphere/reference_grids.h"

namespace offgrid::test {
namespace {

using Case = ReferenceCase;
using Outputs = ReferenceCase::Outputs;

template <class Module, bool kIsInverse>
Outputs harmonic_transform(Case& c) {
  Module layer(nn::SHTOptions(c.arg<int64_t>("nlat"), c.arg<int64_t>("nlon"))
                   .grid(latitudes_of(c, "grid"))
                   .lmax(c.optional_arg<int64_t>("lmax"))
                   .mmax(c.optional_arg<int64_t>("mmax"))
                   .norm(c.arg<std::string>("norm"))
                   .csphase(c.arg<bool>("csphase")));
  const Tensor x = c.input("x");
  return {{"y", kIsInverse ? layer(at::view_as_complex(x)) : at::view_as_real(layer(x))}};
}

Outputs spectral_conv_s2(Case& c) {
  nn::SpectralConvS2 layer(
      nn::SpectralConvS2Options(c.arg<nn::GridShape>("in_shape"), c.arg<nn::GridShape>("out_shape"),
                                c.arg<int64_t>("in_channels"), c.arg<int64_t>("out_channels"))
          .num_groups(c.arg<int64_t>("num_groups"))
          .grid_in(latitudes_of(c, "grid_in"))
          .grid_out(latitudes_of(c, "grid_out"))
          .bias(c.arg<bool>("bias")));
  c.load(*layer);
  return {{"y", layer(c.input("x"))}};
}

Outputs spectral_conv(Case& c) {
  const ops::HarmonicOptions limits{c.arg<int64_t>("lmax"), c.arg<int64_t>("lmax")};
  nn::SpectralConv layer(nn::SpectralConvOptions(ops::HarmonicPlan(grid_of(c, "in"), limits),
                                                 ops::HarmonicPlan(grid_of(c, "out"), limits),
                                                 c.arg<int64_t>("in_channels"),
                                                 c.arg<int64_t>("out_channels"))
                             .num_groups(c.arg<int64_t>("num_groups"))
                             .operator_type(c.arg<std::string>("operator_type"))
                             .separable(c.arg<bool>("separable"))
                             .bias(c.arg<bool>("bias")));
  c.load(*layer);
  const auto [y, residual] = layer(c.input("x"));
  return {{"y", y}, {"residual", residual}};
}

template <class Module>
Outputs attention_on_sphere(Case& c) {
  Module layer(nn::AttentionS2Options(c.arg<int64_t>("in_channels"),
                                      c.arg<nn::GridShape>("in_shape"),
                                      c.arg<nn::GridShape>("out_shape"))
                   .grid_in(latitudes_of(c, "grid_in"))
                   .grid_out(latitudes_of(c, "grid_out"))
                   .num_heads(c.arg<int64_t>("num_heads"))
                   .scale(c.optional_arg<double>("scale"))
                   .use_qknorm(c.arg<bool>("use_qknorm"))
                   .bias(c.arg<bool>("bias"))
                   .k_channels(c.optional_arg<int64_t>("k_channels"))
                   .out_channels(c.optional_arg<int64_t>("out_channels"))
                   .theta_cutoff(c.optional_arg<double>("theta_cutoff")));
  c.load(*layer);
  return {{"y", layer(c.input("query"), c.optional_input("key").value_or(Tensor()),
                      c.optional_input("value").value_or(Tensor()))}};
}

nn::CRPSOptions crps_options(const Case& c) {
  return nn::CRPSOptions().crps_type(c.arg<std::string>("crps_type")).alpha(c.arg<double>("alpha"));
}

ops::SphereGrid scoring_grid(const Case& c, const Tensor& y) {
  return nn::averaging_grid({y.size(2), y.size(3)}, c.arg<std::string>("grid_type"));
}

Outputs crps(Case& c) {
  const Tensor y = c.input("observations");
  return {{"y", nn::crps(c.input("forecasts"), y, scoring_grid(c, y), crps_options(c),
                         c.optional_input("spatial_weights"))}};
}

Outputs spectral_crps(Case& c) {
  const Tensor y = c.input("observations");
  const ops::HarmonicPlan plan = nn::spectral_crps_plan(
      {y.size(2), y.size(3), latitudes_of(c, "grid_type")}, c.optional_arg<int64_t>("lmax"));
  return {{"y", nn::spectral_crps(c.input("forecasts"), y, plan, crps_options(c))}};
}

Outputs ensemble_scores(Case& c) {
  const Tensor y = c.input("observations");
  const nn::EnsembleScores scores =
      nn::ensemble_scores(c.input("forecasts"), y, scoring_grid(c, y), c.input("climatology"));
  return {{"rmse", scores.rmse},
          {"spread", scores.spread},
          {"ssr", scores.ssr},
          {"acc", scores.acc},
          {"rank_histogram", scores.rank_histogram}};
}

Outputs diffusion_noise(Case& c) {
  const Tensor draws = at::view_as_complex(c.input("draws"));
  nn::DiffusionNoiseS2 noise(nn::DiffusionNoiseS2Options(c.arg<nn::GridShape>("img_shape"),
                                                         draws.size(1),
                                                         c.arg<int64_t>("num_channels"))
                                 .sigma(c.arg<double>("sigma"))
                                 .kT(c.arg<std::vector<double>>("kT"))
                                 .lambd({c.arg<double>("lambd")})
                                 .grid_type(latitudes_of(c, "grid_type"))
                                 .lmax(c.optional_arg<int64_t>("lmax"))
                                 .reflect(c.arg<bool>("reflect")));
  noise->to(c.device());
  Tensors steps;
  for (const Tensor& draw : draws.unbind(0)) {
    steps.push_back(noise(draw));
  }
  return {{"y", at::stack(steps)}};
}

Outputs zenith(Case& c) {
  return {
      {"y", nn::cos_zenith_angle(c.input("time"), c.input("lat"), c.input("lon")).to(at::kFloat)}};
}

// With the options that both networks have.
template <class Network, class Config>
Outputs forecast(Case& c, Config config) {
  config.inp_shape = c.arg<nn::GridShape>("inp_shape");
  config.num_layers = c.arg<int64_t>("num_layers");
  config.scale_factor = c.arg<int64_t>("scale_factor");
  config.model_grid_type = latitudes_of(c, "model_grid_type");
  config.sht_grid_type = latitudes_of(c, "sht_grid_type");
  config.hard_thresholding_fraction = c.arg<double>("hard_thresholding_fraction");
  config.mlp_ratio = c.arg<double>("mlp_ratio");
  config.activation_function = c.arg<std::string>("activation_function");
  config.bias = c.arg<bool>("bias");
  config.big_skip = c.arg<bool>("big_skip");
  Network network(config);
  c.load(*network);
  return {{"y", network(c.input("x"))}};
}

Outputs fourcastnet3(Case& c) {
  const auto kernel = c.arg<nn::GridShape>("kernel_shape");
  return forecast<models::FourCastNet3>(
      c, models::FourCastNet3Config{.channel_names = c.arg<Names>("channel_names"),
                                    .aux_channel_names = c.arg<Names>("aux_channel_names"),
                                    .atmo_embed_dim = c.arg<int64_t>("atmo_embed_dim"),
                                    .surf_embed_dim = c.arg<int64_t>("surf_embed_dim"),
                                    .aux_embed_dim = c.arg<int64_t>("aux_embed_dim"),
                                    .sfno_block_frequency = c.arg<int64_t>("sfno_block_frequency"),
                                    .kernel_shape = {kernel[0], kernel[1]},
                                    .filter_basis_type = c.arg<std::string>("filter_basis_type"),
                                    .clamp_water = c.arg<bool>("clamp_water")});
}

Outputs sfno(Case& c) {
  return forecast<models::SFNO>(
      c, models::SFNOConfig{.inp_chans = c.arg<int64_t>("inp_chans"),
                            .out_chans = c.arg<int64_t>("out_chans"),
                            .embed_dim = c.arg<int64_t>("embed_dim"),
                            .operator_type = c.arg<std::string>("operator_type"),
                            .normalization_layer = c.arg<std::string>("normalization_layer"),
                            .pos_embed = c.arg<std::string>("pos_embed"),
                            .separable = c.arg<bool>("separable")});
}

}  // namespace

ReferenceFamily weather_reference() {
  const auto sphere = sphere_reference().ops;
  const auto disco = [=](Case& c) {
    return sphere.at(c.arg<bool>("transpose") ? "disco_conv_transpose" : "disco_conv")(c);
  };
  return {.main_output = "y",
          .ops = {{"any_grid", sphere.at("s2_grid")},
                  {"disco_any_grid", disco},
                  {"resample_any_grid", sphere.at("resample_s2")},
                  {"sht", harmonic_transform<nn::RealSHT, false>},
                  {"inverse_sht", harmonic_transform<nn::InverseRealSHT, true>},
                  {"vector_sht", harmonic_transform<nn::RealVectorSHT, false>},
                  {"inverse_vector_sht", harmonic_transform<nn::InverseRealVectorSHT, true>},
                  {"spectral_conv_s2", spectral_conv_s2},
                  {"spectral_conv", spectral_conv},
                  {"neighborhood_attention_s2", attention_on_sphere<nn::NeighborhoodAttentionS2>},
                  {"attention_s2", attention_on_sphere<nn::AttentionS2>},
                  {"crps", crps},
                  {"spectral_crps", spectral_crps},
                  {"ensemble_scores", ensemble_scores},
                  {"diffusion_noise", diffusion_noise},
                  {"cos_zenith_angle", zenith},
                  {"fcn3", fourcastnet3},
                  {"sfno", sfno}}};
}

}  // namespace offgrid::test
