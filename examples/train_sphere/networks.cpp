#include "train_sphere/networks.h"

#include <algorithm>
#include <map>
#include <numbers>

#include <ATen/ATen.h>

#include "offgrid/models/fourcastnet3.h"
#include "offgrid/models/sfno.h"
#include "offgrid/nn/sphere.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

// Longitudes can only be thinned by a whole factor.
ops::SphereGrid coarser(const ops::SphereGrid& grid) {
  return {std::max<int64_t>((grid.nlat() + 1) / 2, 3),
          grid.nlon() / (grid.nlon() % 2 == 0 ? 2 : 1)};
}

// `reach` is in rows of the coarser grid.
nn::DiscreteContinuousConvS2Options link(int64_t inputs, int64_t outputs,
                                         const ops::SphereGrid& from, const ops::SphereGrid& to,
                                         double reach) {
  const auto gaps = static_cast<double>(std::min(from.nlat(), to.nlat()) - 1);
  return nn::DiscreteContinuousConvS2Options(inputs, outputs, {from.nlat(), from.nlon()},
                                             {to.nlat(), to.nlon()}, {3, 3})
      .basis_type("morlet")
      .basis_norm_mode("mean")
      .grid_in(from.latitudes())
      .grid_out(to.latitudes())
      .theta_cutoff(reach * std::numbers::pi / gaps);
}

// `width` features on the finest of three grids, and twice as many on each coarser one.
Network add_unet(torch::nn::Module& owner, int64_t width, const ops::SphereGrid& grid,
                 int64_t channels, int64_t extras) {
  constexpr int kDepths = 3;
  struct Depth {
    nn::DiscreteContinuousConvS2 enter;  // from the next finer grid, or the input
    nn::DiscreteContinuousConvS2 refine;
    nn::DiscreteContinuousConvTransposeS2 leave;  // back to where `enter` came from
  };
  std::vector<Depth> depths;
  ops::SphereGrid outer = grid;
  for (int depth = 0; depth < kDepths; ++depth) {
    const bool is_top = depth == 0;
    const ops::SphereGrid own = is_top ? grid : coarser(outer);
    const int64_t features = width << depth;
    const double reach = is_top ? 2.5 : 1.5;
    const auto add = [&](const char* role, const auto& layer) {
      return owner.register_module(role + std::to_string(depth), layer);
    };
    depths.push_back(
        {.enter = add("enter",
                      nn::DiscreteContinuousConvS2(link(is_top ? channels + extras : features / 2,
                                                        features, outer, own, reach))),
         .refine =
             add("refine", nn::DiscreteContinuousConvS2(link(features, features, own, own, 2.5))),
         .leave =
             add("leave", nn::DiscreteContinuousConvTransposeS2(link(
                              features, is_top ? channels : features / 2, own, outer, reach)))});
    outer = own;
  }
  depths.front().leave->weight.detach().zero_();
  return [depths](Tensor x) mutable {
    std::vector<Tensor> entered;
    entered.reserve(depths.size());
    for (Depth& depth : depths) {
      entered.push_back(depth.enter(entered.empty() ? x : at::gelu(entered.back())));
    }
    for (int depth = kDepths - 1; depth >= 0; --depth) {
      const Tensor features = depth == kDepths - 1 ? entered[depth] : entered[depth] + x;
      x = depths[depth].leave(features + depths[depth].refine(at::gelu(features)));
    }
    return x;
  };
}

template <class Model, class Config>
Network add_operator(torch::nn::Module& owner, Config config, const Design& design,
                     const ops::SphereGrid& grid, std::string_view last_layer) {
  config.inp_shape = {grid.nlat(), grid.nlon()};
  config.num_layers = design.layers;
  config.scale_factor = design.scale_factor;
  config.model_grid_type = grid.latitudes();
  if (design.scale_factor == 1) {
    config.sht_grid_type = grid.latitudes();  // which spares the skips a lossy change of grid
  }
  config.big_skip = false;
  Model model(std::move(config));
  owner.register_module("network", model);
  for (const auto& parameter : model->named_parameters()) {
    if (parameter.key().ends_with(last_layer)) {
      parameter.value().detach().zero_();
    }
  }
  return [model](const Tensor& x) mutable { return model->forward(x); };
}

// FourCastNet 3 shares weights between levels, which must therefore have the same variables.
std::vector<int64_t> levels_of(const Weather& weather) {
  std::map<std::string, std::vector<std::string>> variables;
  std::vector<std::string> labels;
  for (const io::ChannelOrigin& origin : weather.origins) {
    labels.push_back(origin.name().substr(origin.variable.size()));
    if (!labels.back().empty()) {
      variables[labels.back()].push_back(origin.variable);
    }
  }
  const bool are_alike = std::ranges::all_of(
      variables, [&](const auto& level) { return level.second == variables.begin()->second; });
  std::vector<int64_t> levels(labels.size(), -1);
  for (size_t i = 0; i < labels.size(); ++i) {
    if (are_alike && !labels[i].empty()) {
      levels[i] = std::distance(variables.begin(), variables.find(labels[i]));
    }
  }
  return levels;
}

}  // namespace

std::string choose_network(Configuration& config) {
  return config.choose_model(
      "model", {{"unet", "spherical_unet"}, {"sfno", "sfno"}, {"fcn3", "fourcastnet3"}}, "unet");
}

Design read_design(Configuration& config, const cxxopts::ParseResult& arguments,
                   const std::string& kind, const Weather& weather, bool is_ensemble) {
  constexpr int64_t kNoiseChannels = 4;
  const bool is_unet = kind == "unet";
  Design design{.kind = kind, .width = config.integer(Part::kModel, "width", 1, is_unet ? 16 : 32)};
  if (is_unet) {
    TORCH_CHECK(arguments.count("layers") + arguments.count("scale-factor") == 0,
                "--layers and --scale-factor are for --model sfno and fcn3");
  } else {
    design.layers = config.integer(Part::kModel, "layers", 1, 4);
    design.scale_factor = config.integer(Part::kModel, "scale-factor", 1,
                                         weather.nlat > 64 && weather.nlon % 2 == 0 ? 2 : 1);
    TORCH_CHECK(weather.nlon % design.scale_factor == 0 && weather.nlat / design.scale_factor > 1,
                "--scale-factor ", design.scale_factor, " must divide the ", weather.nlon,
                " longitudes, and leave two of the ", weather.nlat, " latitudes");
  }
  if (kind == "fcn3") {
    design.levels = config.inherit("levels", levels_of(weather));
  }

  const bool has_dates = weather.seconds().defined();
  const std::string zenith =
      config.text(Part::kModel, "zenith", has_dates && !is_unet ? "yes" : "no");
  TORCH_CHECK(zenith == "yes" || zenith == "no", "--zenith must be yes or no, but is '", zenith,
              "'");
  design.has_zenith = zenith == "yes";
  TORCH_CHECK(has_dates || !design.has_zenith, weather.name,
              ": has no dates in the standard calendar, which a model with --zenith yes needs");

  const std::optional<SavedRun>& saved = config.saved();
  const bool is_recorded = saved.has_value() && !saved->record.model.empty();
  design.noise_channels =
      config.inherit("noise_channels", is_ensemble && !is_recorded ? kNoiseChannels : 0);
  TORCH_CHECK(design.noise_channels > 0 || !is_ensemble, config.file(),
              ": was trained without --ensemble, so it takes no noise to make members differ");
  design.has_damping = !saved.has_value() || saved->weights.contains("damping");
  return design;
}

Network add_network(torch::nn::Module& owner, const Design& design, const ops::SphereGrid& grid,
                    int64_t channels, int64_t extras) {
  if (design.kind == "unet") {
    return add_unet(owner, design.width, grid, channels, extras);
  }
  if (design.kind == "sfno") {
    return add_operator<models::SFNO>(
        owner,
        models::SFNOConfig{
            .inp_chans = channels + extras, .out_chans = channels, .embed_dim = design.width},
        design, grid, "decoder.fwd.2.weight");
  }
  // The network reads a channel's level from its name.
  models::FourCastNet3Config config{.channel_names = {},
                                    .aux_channel_names = std::vector<std::string>(extras, "extra"),
                                    .atmo_embed_dim = design.width,
                                    .surf_embed_dim = design.width,
                                    .aux_embed_dim = (design.width + 1) / 2,
                                    .clamp_water = false};
  for (const int64_t level : design.levels) {
    config.channel_names.push_back(level < 0 ? "surface" : c10::str("level", level));
  }
  return add_operator<models::FourCastNet3>(owner, std::move(config), design, grid,
                                            "_decoder.conv.weight");
}

}  // namespace offgrid::examples
