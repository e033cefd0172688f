#include "train_sphere/problem.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <ATen/ATen.h>
#include <c10/util/StringUtil.h>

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
  const std::string& name = weather.names[channel];
  return config.trained_with<Names>("units").has_value() || name == variable_of(name)
             ? name
             : c10::str(variable_of(name), "[", weather.stored_levels[channel], "]");
}

// Each variable's levels as they stand in the file.
std::vector<int64_t> stored_order(const Weather& weather) {
  std::vector<int64_t> order(weather.names.size());
  int64_t first = 0;
  for (int64_t channel = 0; channel < std::ssize(order); ++channel) {
    if (variable_of(weather.names[channel]) != variable_of(weather.names[first])) {
      first = channel;
    }
    order.at(first + weather.stored_levels[channel]) = channel;
  }
  return order;
}

// By name, or by place if either side is an array.
void match_channels(const Configuration& config, Weather& weather) {
  const std::optional<Names> trained = config.trained_with<Names>("channels");
  if (!trained.has_value()) {
    // A checkpoint of offgrid 0.1 names no channels, and was trained on them in this order.
    if (config.resumes() && weather.latitudes.defined()) {
      weather.select_channels(stored_order(weather));
    }
    return;
  }
  if (!weather.has_names || trained_channels(config).empty()) {
    TORCH_CHECK(trained->size() == weather.names.size(), config.file(), ": was trained on ",
                trained->size(), " channels, but ", weather.name, " has ", weather.names.size());
    return;
  }
  Names found;
  for (size_t channel = 0; channel < weather.names.size(); ++channel) {
    found.push_back(name_in_weights(config, weather, channel));
  }
  std::vector<int64_t> order;
  for (const std::string& name : *trained) {
    order.push_back(std::ranges::find(found, name) - found.begin());
    TORCH_CHECK(order.back() < std::ssize(found), config.file(), ": was trained on the channel '",
                name, "', but ", weather.name, " has only ", c10::Join(", ", weather.names));
  }
  weather.select_channels(order);
}

// The inverse of ChannelOrigin::name, with axes named after the variable.
io::ChannelOrigin origin_named(const std::string& channel) {
  io::ChannelOrigin origin{.variable = variable_of(channel)};
  for (size_t at = origin.variable.size() + 1; at < channel.size();) {
    const size_t end = std::min(channel.find(',', at), channel.size() - 1);
    const std::string label = channel.substr(at, end - at);
    origin.levels.push_back({.axis = c10::str(origin.variable, "_level", origin.levels.size()),
                             .label = label,
                             .is_number = c10::tryToNumber<double>(label).has_value()});
    at = end + 1;
  }
  return origin;
}

// So that the weights take the forecast from an array back as a start.
void name_as_trained(const Configuration& config, Weather& weather) {
  const Names channels = trained_channels(config);
  const Names units = config.trained_with<Names>("units").value_or(Names());
  if (!weather.has_names && !channels.empty() && units.size() == channels.size()) {
    weather.names = channels;
    weather.units = units;
    std::ranges::transform(channels, weather.origins.begin(), origin_named);
  }
}

// Those of the weights, which the file must share.
ops::Latitudes own_latitudes(Configuration& config, const Weather& weather) {
  const Tensor given =
      weather.latitudes.defined() ? weather.latitudes.contiguous() : at::empty({0}, at::kDouble);
  const Tensor degrees = at::tensor(
      config.inherit("latitudes", std::vector(given.const_data_ptr<double>(),
                                              given.const_data_ptr<double>() + given.numel())),
      at::kDouble);
  TORCH_CHECK(degrees.numel() == weather.nlat, "--grid own needs a file that has latitudes");
  if (given.numel() > 0) {
    const auto row = (given - degrees).abs().argmax().item<int64_t>();
    TORCH_CHECK(std::abs((given - degrees)[row].item<double>()) < 1e-3, config.file(),
                ": was trained with the latitude ", degrees[row].item<double>(), " in row ", row,
                ", but ", weather.name, " has ", given[row].item<double>());
  }
  return ops::Latitudes((90 - degrees).deg2rad());
}

void match_columns_and_rows(Configuration& config, const Weather& weather, bool is_named) {
  const int64_t nlat = config.trained_with<int64_t>("nlat").value_or(weather.nlat);
  const int64_t nlon = config.trained_with<int64_t>("nlon").value_or(weather.nlon);
  TORCH_CHECK(nlat == weather.nlat && nlon == weather.nlon, config.file(), ": was trained on ",
              nlat, " latitudes and ", nlon, " longitudes, but ", weather.name, " has ",
              weather.nlat, " and ", weather.nlon);
  config.set("nlat", nlat);
  config.set("nlon", nlon);
  std::optional<double> first = config.trained_with<double>("first_longitude");
  if (weather.longitudes.defined()) {
    const auto own = weather.longitudes[0].item<double>();
    first = first.value_or(own);
    TORCH_CHECK(is_named || std::abs(*first - own) < 1e-3, config.file(),
                ": was trained on longitudes from ", *first, ", but those of ", weather.name,
                " start at ", own, ". To use them all the same, pass --grid");
  }
  if (first.has_value()) {
    config.set("first_longitude", *first);
  }
}

ops::SphereGrid chosen_grid(Configuration& config, const Weather& weather, bool is_named) {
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
                ". To use them all the same, pass --grid ", kind);
  }
  return {weather.nlat, weather.nlon, kind == kOwnGrid ? own_latitudes(config, weather) : kind};
}

// The weights forecast a span of time, which is another number of steps if those differ in length.
int64_t chosen_lead(Configuration& config, const Weather& weather) {
  const int64_t lead = config.integer(Part::kModel, "lead", 1, 4);
  const double trained = config.trained_with<double>("step_hours").value_or(0);
  const double own = weather.step_hours().value_or(trained);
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

// Fields far from the weights' climate are other fields, or are in other units. `sample` is
// [some, channels, nlat, nlon].
void check_magnitudes(const Configuration& config, const Weather& weather, const Tensor& sample) {
  constexpr double kLimit = 20;
  constexpr double kLimitInOtherUnits = 5;  // which may be only another spelling
  const std::optional<SavedRun>& saved = config.saved();
  if (!saved.has_value() || config.has_seen_data() || !saved->weights.contains("climate") ||
      !saved->weights.contains("scale")) {
    return;
  }
  const Tensor& climate = saved->weights.at("climate");
  const Tensor& scale = saved->weights.at("scale");
  if (climate.sizes() != sample.sizes().slice(1) || scale.numel() != climate.size(0)) {
    return;  // Loading says so.
  }
  Names units = config.trained_with<Names>("units").value_or(Names());
  units.resize(weather.names.size());
  for (int64_t channel = 0; channel < climate.size(0); ++channel) {
    const Tensor own = sample.select(1, channel);
    const Tensor departure = (own - climate[channel]).abs_().nanmean() / scale[channel];
    // A field near 0 shows a larger unit only by how small it is.
    const Tensor shrinkage = scale[channel] / own.abs().nanmean();
    const std::string& unit = weather.units[channel];
    const bool differs = !unit.empty() && !units[channel].empty() && unit != units[channel];
    const bool is_far = departure.item<double>() > (differs ? kLimitInOtherUnits : kLimit) ||
                        (differs && shrinkage.item<double>() > 10 * kLimitInOtherUnits);
    TORCH_CHECK(!is_far, weather.name, ": '", weather.names[channel], "' averages ",
                own.nanmean().item<double>(), differs ? " " + unit : "", ", but ", config.file(),
                " was trained on values near ", climate[channel].mean().item<double>(),
                differs ? " " + units[channel] : "",
                "; check the units and the order of the channels");
  }
}

Tensor a_few_steps(const Weather& weather) {
  std::vector<Tensor> steps;
  for (int64_t step = 0; step < weather.steps.numel(); step += weather.steps.numel() / 8 + 1) {
    steps.push_back(weather.read(step, 1));
  }
  return at::cat(steps);
}

Weather open_files(const Configuration& config, const cxxopts::ParseResult& arguments,
                   const Paths& paths) {
  const Names given = arguments.count("variable") > 0 ? arguments["variable"].as<Names>() : Names();
  return open_weather(paths, is_array(paths.front()) ? given : chosen_variables(config, given));
}

bool is_member(const io::ChannelOrigin::Level& level) {
  const auto name = level.attributes.find("standard_name");
  return level.axis == "member" ||
         (name != level.attributes.end() && name->second == "realization");
}

// Just `weather`, unless it has an axis of members that the weights do not take for channels.
std::vector<Weather> members_of(const Configuration& config, const Weather& weather) {
  const Names trained = trained_channels(config);
  Weather plain = weather;
  Names labels;
  Names label_of(weather.names.size());
  for (size_t i = 0; i < weather.names.size(); ++i) {
    auto& levels = plain.origins[i].levels;
    const auto member = std::ranges::find_if(levels, is_member);
    if (member == levels.end()) {
      continue;
    }
    if (std::ranges::count(trained, weather.names[i]) > 0) {
      return {weather};
    }
    label_of[i] = member->label;
    if (std::ranges::count(labels, member->label) == 0) {
      labels.push_back(member->label);
    }
    levels.erase(member);
    plain.names[i] = plain.origins[i].name();
  }
  std::vector<Weather> members(std::max<size_t>(labels.size(), 1), plain);
  for (size_t member = 0; member < labels.size(); ++member) {
    std::vector<int64_t> own;
    for (int64_t i = 0; i < std::ssize(label_of); ++i) {
      if (label_of[i].empty() || label_of[i] == labels[member]) {
        own.push_back(i);
      }
    }
    members[member].select_channels(own);
  }
  return members;
}

}  // namespace

Paths files_of(const cxxopts::ParseResult& arguments, const std::string& option) {
  Paths paths;
  for (const cxxopts::KeyValue& argument : arguments.arguments()) {
    if (argument.key() == option || argument.key() == "more-files") {
      TORCH_CHECK(argument.key() == option || !paths.empty(), "unexpected argument '",
                  argument.value(), "'; see --help");
      paths.emplace_back(argument.value());
    }
  }
  return paths;
}

Problem read_problem(Configuration& config, const cxxopts::ParseResult& arguments) {
  const Paths paths = files_of(arguments, "data");
  const bool has_grid = arguments.count("grid") > 0;
  TORCH_CHECK(!paths.empty() || (arguments.count("variable") == 0 && !has_grid),
              "--variable and --grid need --data");
  const double memory = 0x1p30 * positive_option(arguments, "memory");
  Weather weather = paths.empty() ? generate_weather() : open_files(config, arguments, paths);
  match_channels(config, weather);
  if (paths.empty()) {
    config.use_generated_data();
  }
  config.set("channels", weather.names);
  config.set("units", weather.units);
  match_columns_and_rows(config, weather, has_grid);
  const int64_t lead = chosen_lead(config, weather);

  const int64_t times = weather.steps.numel();
  const int64_t train_steps = times * 4 / 5;
  const double bytes = sizeof(float) * static_cast<double>(times * weather.step_values());
  Survey survey = survey_of(weather, train_steps, /*keeps=*/bytes <= memory);
  if (!paths.empty()) {
    config.use_data(weather.name, survey.fingerprint);
  }
  const ops::SphereGrid grid = chosen_grid(config, weather, has_grid);
  check_magnitudes(config, weather, a_few_steps(weather));
  return {.weather = std::move(weather),
          .grid = grid,
          .lead = lead,
          .train_steps = train_steps,
          .survey = std::move(survey)};
}

Start read_start(Configuration& config, const cxxopts::ParseResult& arguments) {
  std::vector<Weather> members =
      members_of(config, open_files(config, arguments, files_of(arguments, "predict")));
  const Weather& weather = members.front();
  const bool has_grid = arguments.count("grid") > 0;
  config.use_data(weather.name, "a start");
  match_columns_and_rows(config, weather, has_grid);
  const ops::SphereGrid grid = chosen_grid(config, weather, has_grid);

  const int64_t times = weather.steps.numel();
  const int64_t step = integer_or(arguments, "from", 0, times - 1);
  TORCH_CHECK(step < times, "--from ", step, ": ", weather.name, " has the steps 0 to ", times - 1);
  const Tensor all = weather.source(step, 1)[0];
  std::vector<Tensor> states;
  for (Weather& member : members) {
    match_channels(config, member);
    name_as_trained(config, member);
    states.push_back(all.index_select(0, at::tensor(member.places)));
    for (int64_t channel = 0; channel < std::ssize(member.names); ++channel) {
      TORCH_CHECK(!states.back()[channel].isnan().all().item<bool>(), weather.name, ": '",
                  member.names[channel], "' has no values in step ", step,
                  "; choose another with --from");
    }
  }
  const Tensor fields = at::stack(states);
  check_magnitudes(config, weather, fields);
  return {.weather = weather, .grid = grid, .step = step, .fields = fields};
}

}  // namespace offgrid::examples
