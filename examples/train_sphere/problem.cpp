#include "train_sphere/problem.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <ATen/ATen.h>

#include "common/fingerprint.h"

namespace offgrid::examples {
namespace {

using at::Tensor;
using Names = std::vector<std::string>;

std::string variable_of(const std::string& channel) { return channel.substr(0, channel.find('[')); }

// Empty without weights, or if they were trained on an array.
Names trained_channels(const Configuration& config) {
  const Names channels = config.trained_with<Names>("channels").value_or(Names());
  return channels.empty() || channels.front() == "channel 0" ? Names() : channels;
}

Names chosen_variables(const Configuration& config, const Names& given) {
  Names trained = trained_channels(config);
  std::ranges::transform(trained, trained.begin(), variable_of);
  trained.erase(std::ranges::unique(trained).begin(), trained.end());
  if (!given.empty() && !trained.empty()) {
    config.check_option("variable", given, trained);
  }
  return given.empty() ? trained : given;
}

// Weights of offgrid 0.1, which have no units, name a level by its place in the file.
std::string name_in_weights(const Configuration& config, const Weather& weather, size_t channel) {
  const std::string& name = weather.channels[channel];
  return config.trained_with<Names>("units").has_value() || name == variable_of(name)
             ? name
             : c10::str(variable_of(name), "[", weather.stored_levels[channel], "]");
}

void select_channels(Weather& weather, const std::vector<int64_t>& order) {
  if (order.size() == weather.channels.size() && std::ranges::is_sorted(order)) {
    return;
  }
  Names channels;
  Names units;
  for (const int64_t channel : order) {
    channels.push_back(weather.channels[channel]);
    units.push_back(weather.units[channel]);
  }
  weather.fields = weather.fields.index_select(1, at::tensor(order));
  weather.channels = std::move(channels);
  weather.units = std::move(units);
}

// Each variable's levels as they stand in the file.
std::vector<int64_t> stored_order(const Weather& weather) {
  std::vector<int64_t> order(weather.channels.size());
  int64_t first = 0;
  for (int64_t channel = 0; channel < std::ssize(order); ++channel) {
    if (variable_of(weather.channels[channel]) != variable_of(weather.channels[first])) {
      first = channel;
    }
    order.at(first + weather.stored_levels[channel]) = channel;
  }
  return order;
}

// By name, or by place if either side is an array.
void match_channels(const Configuration& config, Weather& weather, bool has_names) {
  const std::optional<Names> trained = config.trained_with<Names>("channels");
  if (!trained.has_value()) {
    // A checkpoint of offgrid 0.1 names no channels, and was trained on them in this order.
    if (config.resumes() && !weather.stored_levels.empty()) {
      select_channels(weather, stored_order(weather));
    }
    return;
  }
  if (!has_names || trained_channels(config).empty()) {
    TORCH_CHECK(trained->size() == weather.channels.size(), config.file(), ": was trained on ",
                trained->size(), " channels, but ", weather.name, " has ", weather.channels.size());
    return;
  }
  Names found;
  for (size_t channel = 0; channel < weather.channels.size(); ++channel) {
    found.push_back(name_in_weights(config, weather, channel));
  }
  std::vector<int64_t> order;
  for (const std::string& name : *trained) {
    order.push_back(std::ranges::find(found, name) - found.begin());
    TORCH_CHECK(order.back() < std::ssize(found), config.file(), ": was trained on the channel '",
                name, "', but ", weather.name, " has only ", c10::Join(", ", weather.channels));
  }
  select_channels(weather, order);
}

// Those of the weights, which the file must share.
ops::Latitudes own_latitudes(Configuration& config, const Weather& weather) {
  const Tensor given =
      weather.latitudes.defined() ? weather.latitudes.contiguous() : at::empty({0}, at::kDouble);
  const Tensor degrees = at::tensor(
      config.inherit("latitudes", std::vector(given.const_data_ptr<double>(),
                                              given.const_data_ptr<double>() + given.numel())),
      at::kDouble);
  TORCH_CHECK(degrees.numel() == weather.fields.size(2),
              "--grid own needs a file that has latitudes");
  if (given.numel() > 0) {
    const auto row = (given - degrees).abs().argmax().item<int64_t>();
    TORCH_CHECK(std::abs((given - degrees)[row].item<double>()) < 1e-3, config.file(),
                ": was trained with the latitude ", degrees[row].item<double>(), " in row ", row,
                ", but ", weather.name, " has ", given[row].item<double>());
  }
  return ops::Latitudes((90 - degrees).deg2rad());
}

ops::SphereGrid chosen_grid(Configuration& config, const Weather& weather, bool is_named) {
  config.require("nlat", weather.fields.size(2));
  config.require("nlon", weather.fields.size(3));
  const std::optional<std::string> seen =
      weather.latitudes.defined() ? grid_with(weather.latitudes) : std::nullopt;
  const std::string kind = config.text(Part::kModel, "grid", seen.value_or("equiangular"));
  if (!is_named && weather.latitudes.defined() && !config.has_seen_data()) {
    TORCH_CHECK(seen.has_value(), weather.name, ": its ", weather.latitudes.numel(),
                " latitudes from ", weather.latitudes[0].item<double>(), " to ",
                weather.latitudes[-1].item<double>(),
                " do not span the globe. To treat them as if they did, pass --grid");
    TORCH_CHECK(seen == kind, config.file(), ": was trained with --grid ", kind,
                ", but the latitudes of ", weather.name, " are ", *seen,
                ". To use them all the same, pass that --grid");
  }
  return {weather.fields.size(2), weather.fields.size(3),
          kind == kOwnGrid ? own_latitudes(config, weather) : kind};
}

// The weights forecast a span of time, which is another number of steps if those differ in length.
int64_t chosen_lead(Configuration& config, const Weather& weather) {
  const int64_t lead = config.integer(Part::kModel, "lead", 1, 4);
  const double trained = config.trained_with<double>("step_hours").value_or(0);
  const double own = weather.step_hours.value_or(trained);
  if (own > 0) {
    config.set("step_hours", trained > 0 ? trained : own);
  }
  // The mean length of a month depends on which months there are.
  if (trained <= 0 || std::abs(own / trained - 1) < 0.05) {
    return lead;
  }
  const double steps = static_cast<double>(lead) * trained / own;
  TORCH_CHECK(std::abs(steps - std::round(steps)) < 1e-4 * steps, config.file(),
              ": was trained with --lead ", lead, " on steps of ", trained, " hours, but ",
              weather.name, " has steps of ", own, " hours, which do not add up to that");
  return std::llround(steps);
}

// Fields far from the weights' climate are other fields, or are in other units.
void check_magnitudes(const Configuration& config, const Weather& weather) {
  constexpr double kLimit = 1000;
  constexpr double kLimitInOtherUnits = 5;  // which may be only another spelling
  const std::optional<SavedRun>& saved = config.saved();
  if (!saved.has_value() || config.has_seen_data() || !saved->weights.contains("climate") ||
      !saved->weights.contains("scale")) {
    return;
  }
  const Tensor& climate = saved->weights.at("climate");
  const Tensor& scale = saved->weights.at("scale");
  if (climate.sizes() != weather.fields.sizes().slice(1) || scale.numel() != climate.size(0)) {
    return;  // Loading says so.
  }
  Names units = config.trained_with<Names>("units").value_or(Names());
  units.resize(weather.channels.size());
  for (int64_t channel = 0; channel < climate.size(0); ++channel) {
    const Tensor own = weather.fields.select(1, channel);
    const Tensor departure = (own - climate[channel]).abs_().nanmean() / scale[channel];
    const std::string& unit = weather.units[channel];
    const bool differs = !unit.empty() && !units[channel].empty() && unit != units[channel];
    TORCH_CHECK(!(departure.item<double>() > (differs ? kLimitInOtherUnits : kLimit)), weather.name,
                ": '", weather.channels[channel], "' averages ", own.nanmean().item<double>(),
                differs ? " " + unit : "", ", but ", config.file(), " was trained on values near ",
                climate[channel].mean().item<double>(), differs ? " " + units[channel] : "",
                "; check the units and the order of the channels");
  }
}

}  // namespace

Problem read_problem(Configuration& config, const cxxopts::ParseResult& arguments) {
  const std::optional<std::string> path = text_option(arguments, "data");
  const bool has_grid = arguments.count("grid") > 0;
  const Names given = arguments.count("variable") > 0 ? arguments["variable"].as<Names>() : Names();
  TORCH_CHECK(path.has_value() || (given.empty() && !has_grid),
              "--variable and --grid need --data");
  const bool has_names = !path.has_value() || !is_array(*path);
  Weather weather = path.has_value()
                        ? read_weather(*path, has_names ? chosen_variables(config, given) : given)
                        : generate_weather();
  weather.units.resize(weather.channels.size());
  match_channels(config, weather, has_names);
  if (path.has_value()) {
    config.use_data(weather.name, Fingerprint().add(weather.fields).add(weather.steps).text());
  } else {
    config.use_generated_data();
  }
  config.set("channels", weather.channels);
  config.set("units", weather.units);
  const ops::SphereGrid grid = chosen_grid(config, weather, has_grid);
  const int64_t lead = chosen_lead(config, weather);
  check_magnitudes(config, weather);
  return {.weather = std::move(weather), .grid = grid, .lead = lead};
}

}  // namespace offgrid::examples
