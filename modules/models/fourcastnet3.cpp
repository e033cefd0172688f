#include "offgrid/models/fourcastnet3.h"

#include <algorithm>
#include <numbers>
#include <numeric>
#include <optional>
#include <utility>

#include "offgrid/train/autocast.h"
#include "offgrid/train/recompute.h"

#include "weather_units.h"

namespace offgrid::models {
namespace {

using at::Tensor;
using nn::DiscreteContinuousConvS2;

constexpr std::string_view kFourCastNet = "FourCastNet3";

std::optional<int> pressure_level(const std::string& name) {
  const size_t letter = name.find_last_not_of("0123456789");
  const size_t digits = name.size() - (letter + 1);
  const bool has_level = letter != std::string::npos && name[letter] >= 'a' &&
                         name[letter] <= 'z' && digits >= 1 && digits <= 4 && name != "d2";
  return has_level ? std::optional(std::stoi(name.substr(letter + 1))) : std::nullopt;
}

// Without an index tensor, which would have to reach the device.
Tensor take_channels(const std::vector<Tensor>& planes, const std::vector<int64_t>& places) {
  std::vector<Tensor> taken(places.size());
  std::ranges::transform(places, taken.begin(), [&](int64_t place) { return planes[place]; });
  return at::stack(taken, 1);
}

class LayerScale : public torch::nn::Cloneable<LayerScale> {
 public:
  explicit LayerScale(int64_t channels) : channels_(channels) { LayerScale::reset(); }
  void reset() override {
    weight = register_parameter("weight", at::full({channels_, 1, 1, 1}, 0.1));
  }

  Tensor weight;

 private:
  int64_t channels_;
};

// `aux` may be undefined.
Tensor run_weather_block(const torch::nn::Module& block, bool is_global,
                         const std::string& activation, const Tensor& z, const Tensor& aux) {
  const Tensor in = aux.defined() ? at::cat({z, aux}, 1) : z;
  const Tensor mixed =
      is_global ? nn::module_at<nn::SpectralConv>(block, "global_conv").forward(in).y
                : nn::module_at<DiscreteContinuousConvS2>(block, "local_conv").forward(in);
  const Tensor& scale = nn::module_at(block, "layer_scale").as<LayerScale>()->weight;
  return z + run_mlp(block, "mlp", activation, mixed, scale.flatten(1));
}

}  // namespace

std::vector<std::string> FourCastNet3Config::published_channels() {
  std::vector<std::string> names{"u10m", "v10m", "u100m", "v100m", "t2m", "msl", "tcwv"};
  for (const char* variable : {"u", "v", "z", "t", "q"}) {
    for (const int level : {50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000}) {
      names.push_back(c10::str(variable, level));
    }
  }
  return names;
}

std::vector<std::string> FourCastNet3Config::published_aux_channels() {
  std::vector<std::string> names{"xzen"};
  for (int i = 0; i < 8; ++i) {
    names.push_back(c10::str("xnoise", i));
  }
  names.insert(names.end(), {"xoro", "xlsml", "xlsms"});
  return names;
}

FourCastNet3Impl::FourCastNet3Impl(FourCastNet3Config config_) : config(std::move(config_)) {
  FourCastNet3Impl::reset();
}

FourCastNet3Impl::Channels FourCastNet3Impl::group_channels() const {
  const int64_t count = std::ssize(config.channel_names);
  TORCH_CHECK(count > 0, kFourCastNet, ": there are no channel_names");
  Channels channels;
  using Level = std::pair<int, std::vector<int64_t>>;
  std::vector<Level> levels;
  for (int64_t i = 0; i < count; ++i) {
    if (const std::optional<int> level = pressure_level(config.channel_names[i])) {
      const auto known = std::ranges::find(levels, *level, &Level::first);
      (known != levels.end() ? *known : levels.emplace_back(*level, std::vector<int64_t>()))
          .second.push_back(i);
    } else {
      channels.surface.push_back(i);
    }
  }
  for (const auto& [level, places] : levels) {
    TORCH_CHECK(places.size() == levels[0].second.size(), kFourCastNet, ": level ", level, " has ",
                places.size(), " channels, but level ", levels[0].first, " has ",
                levels[0].second.size());
    std::ranges::copy(places, std::back_inserter(channels.atmosphere));
  }
  channels.levels = std::ssize(levels);
  channels.auxiliary.resize(config.aux_channel_names.size());
  std::iota(channels.auxiliary.begin(), channels.auxiliary.end(), count);
  std::ranges::stable_partition(channels.auxiliary, [&](int64_t place) {
    const std::string& name = config.aux_channel_names[place - count];
    return name != "xoro" && name != "xlsml" && name != "xlsms";
  });
  return channels;
}

void FourCastNet3Impl::reset() {
  TORCH_CHECK(config.filter_basis_type == "morlet" || config.filter_basis_type == "harmonic",
              kFourCastNet, ": filter_basis_type must be morlet or harmonic, but is '",
              config.filter_basis_type, "'");
  TORCH_CHECK(config.sfno_block_frequency > 0, kFourCastNet,
              ": sfno_block_frequency must be positive");
  channels_ = group_channels();
  const WeatherPlans plans = WeatherPlans::of(kFourCastNet, config);
  const ops::SphereGrid& outer = plans.outer.grid();
  const ops::SphereGrid& inner = plans.inner.grid();
  const auto disco = [&](int64_t in, int64_t out, const ops::SphereGrid& from,
                         const ops::SphereGrid& to, double reach) {
    const double radius = static_cast<double>(config.kernel_shape.first + 1) * std::numbers::pi /
                          static_cast<double>(2 * (from.nlat() - 1));
    return nn::DiscreteContinuousConvS2Options(in, out, {from.nlat(), from.nlon()},
                                               {to.nlat(), to.nlon()}, config.kernel_shape)
        .basis_type(config.filter_basis_type)
        .basis_norm_mode("mean")
        .grid_in(from.latitudes())
        .grid_out(to.latitudes())
        .theta_cutoff(reach * radius)
        .bias(false);
  };
  // Returns the embedding's width, which is 0 without channels.
  const auto add_coders = [&](const std::string& name, int64_t channels,
                              int64_t embedding) -> int64_t {
    if (channels == 0) {
      return 0;
    }
    const int64_t groups = std::gcd(channels, embedding);
    nn::add_module(*this, name + "_encoder.conv",
                   DiscreteContinuousConvS2(
                       disco(channels, embedding, outer, inner, 1).groups(groups).bias(config.bias))
                       .ptr());
    if (name != "aux") {
      nn::add_module(
          *this, name + "_decoder.conv",
          DiscreteContinuousConvS2(disco(embedding, channels, outer, outer, 1).groups(groups))
              .ptr());
    }
    return embedding;
  };
  int64_t state =
      channels_.levels *
      add_coders("atmo", std::ssize(channels_.atmosphere) / std::max<int64_t>(channels_.levels, 1),
                 config.atmo_embed_dim);
  state += add_coders("surf", std::ssize(channels_.surface), config.surf_embed_dim);
  const int64_t width =
      state + add_coders("aux", std::ssize(channels_.auxiliary), config.aux_embed_dim);
  for (int64_t i = 0; i < config.num_layers; ++i) {
    const std::string block = c10::str("blocks.", i, ".");
    if (i % config.sfno_block_frequency == 0) {
      nn::add_module(
          *this, block + "global_conv",
          nn::SpectralConv(
              nn::SpectralConvOptions(plans.inner, plans.inner, width, width).bias(config.bias))
              .ptr());
    } else {
      nn::add_module(*this, block + "local_conv",
                     DiscreteContinuousConvS2(disco(width, width, inner, inner, 2)).ptr());
    }
    add_mlp(*this, block + "mlp", width, state, config.mlp_ratio, 1);
    nn::add_module(*this, block + "layer_scale", std::make_shared<LayerScale>(state));
  }
  upsample_ =
      nn::ResampleS2(nn::ResampleS2Options(inner.nlat(), inner.nlon(), outer.nlat(), outer.nlon())
                         .grid_in(inner.latitudes())
                         .grid_out(outer.latitudes()));
  upsample_->split(domain_);
  if (config.big_skip) {
    const int64_t count = std::ssize(config.channel_names);
    register_module("residual_transform", Pointwise(count, count, 0.5, false));
  }
}

void FourCastNet3Impl::split(const train::Domain& domain) {
  upsample_->split(domain);  // it is no submodule, as it has no state
  domain_ = domain;
}

// A level at a time, since all of them on the outer grid are the largest tensor of the network.
Tensor FourCastNet3Impl::decode(const Tensor& z, const Tensor& x) {
  const int64_t count = std::ssize(config.channel_names);
  std::vector<int64_t> widths(channels_.levels, config.atmo_embed_dim);
  std::vector<int64_t> places = channels_.atmosphere;
  if (!channels_.surface.empty()) {
    widths.push_back(config.surf_embed_dim);
    std::ranges::copy(channels_.surface, std::back_inserter(places));
  }
  std::vector<Tensor> planes(count);
  auto place = places.begin();
  int64_t level = 0;
  for (const Tensor& part : z.split_with_sizes(widths, 1)) {
    const train::AutocastGuard full_precision(z.device().type(), std::nullopt);
    auto& conv = nn::module_at<DiscreteContinuousConvS2>(
        *this, level++ < channels_.levels ? "atmo_decoder.conv" : "surf_decoder.conv");
    for (const Tensor& plane :
         conv.forward(upsample_(part.to(conv.weight.scalar_type()))).unbind(1)) {
      planes[*place++] = plane;
    }
  }
  if (config.big_skip) {
    planes =
        (at::stack(planes, 1) + run_pointwise(*this, "residual_transform", x.narrow(1, 0, count)))
            .unbind(1);
  }
  for (int64_t i = 0; i < count && config.clamp_water; ++i) {
    if (const std::string& name = config.channel_names[i];
        name == "tcwv" || name.starts_with('q') || name.starts_with('r')) {
      planes[i] = at::where(planes[i] < 0.5, planes[i].relu().square(), planes[i] - 0.25);
    }
  }
  return at::stack(planes, 1);
}

Tensor FourCastNet3Impl::forward(const Tensor& x) {
  check_weather_input(kFourCastNet, x,
                      std::ssize(config.channel_names) + std::ssize(config.aux_channel_names),
                      config.inp_shape, domain_);
  const std::vector<Tensor> planes = x.unbind(1);
  const auto encode = [&](const char* name, const std::vector<int64_t>& places, int64_t levels) {
    const Tensor fields = take_channels(planes, places).unflatten(1, {levels, -1}).flatten(0, 1);
    return nn::module_at<DiscreteContinuousConvS2>(*this, name)
        .forward(fields)
        .unflatten(0, {x.size(0), levels})
        .flatten(1, 2);
  };
  std::vector<Tensor> parts;
  if (channels_.levels > 0) {
    parts.push_back(encode("atmo_encoder.conv", channels_.atmosphere, channels_.levels));
  }
  if (!channels_.surface.empty()) {
    parts.push_back(encode("surf_encoder.conv", channels_.surface, 1));
  }
  Tensor z = at::cat(std::exchange(parts, {}), 1);
  const Tensor aux =
      channels_.auxiliary.empty() ? Tensor() : encode("aux_encoder.conv", channels_.auxiliary, 1);
  int64_t number = 0;
  for (const auto& block : nn::module_at(*this, "blocks").children()) {
    const auto run = [block, is_global = number++ % config.sfno_block_frequency == 0,
                      activation = config.activation_function](const Tensor& state,
                                                               const Tensor& extra) {
      return run_weather_block(*block, is_global, activation, state, extra);
    };
    z = config.checkpoint_blocks ? train::checkpoint_activations(run, z, aux) : run(z, aux);
  }
  return decode(z, x);
}

}  // namespace offgrid::models
