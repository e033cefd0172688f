#include "train_sphere/predict.h"

#include <iostream>
#include <limits>
#include <string_view>

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/hash.h>

#include "offgrid/train/autocast.h"

#include "common/json_text.h"
#include "common/run_folder.h"
#include "common/run_options.h"
#include "train_sphere/forecaster.h"
#include "train_sphere/map.h"
#include "train_sphere/problem.h"
#include "train_sphere/scores.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

constexpr const char* kSource = "offgrid train_sphere --model ";

struct Outlook {
  int64_t steps;
  int64_t members;
  int64_t lead;                 // in steps of the training data
  std::optional<double> hours;  // of one step of the model
};

std::optional<double> chosen_hours(const Configuration& config,
                                   const cxxopts::ParseResult& arguments, const Weather& weather,
                                   int64_t lead) {
  std::optional<double> hours;
  if (arguments.count("lead-hours") > 0) {
    hours = positive_option(arguments, "lead-hours");
  }
  if (const std::optional<double> step = config.trained_with<double>("step_hours")) {
    const double trained = static_cast<double>(lead) * *step;
    config.check_option("lead-hours", hours.value_or(trained), trained);
    hours = trained;
  }
  // The start's own steps may be longer or shorter than those of the training data.
  TORCH_CHECK(hours.has_value() || !weather.has_hours(), config.file(),
              ": does not say how many hours it forecasts ahead; pass --lead-hours");
  return hours;
}

Outlook read_outlook(Configuration& config, const cxxopts::ParseResult& arguments,
                     const Start& start) {
  constexpr int64_t kMostSteps = 1'000'000;
  const int64_t given = start.fields.size(0);
  Outlook outlook{.steps = integer_or(arguments, "steps", 1, 10),
                  .members = given > 1 ? integer_or(arguments, "ensemble", 1, given)
                                       : config.integer(Part::kData, "ensemble", 1, 1),
                  .lead = config.integer(Part::kModel, "lead", 1, 4)};
  TORCH_CHECK(outlook.steps <= kMostSteps, "--steps must be at most ", kMostSteps);
  TORCH_CHECK(given == 1 || outlook.members == given, start.weather.name, ": has ", given,
              " members, but the command has --ensemble ", outlook.members);
  outlook.hours = chosen_hours(config, arguments, start.weather, outlook.lead);
  return outlook;
}

// All but the values. Without dates, the times count hours or the model's steps from the start.
io::GlobalFields header_of(const Configuration& config, const Start& start,
                           const Outlook& outlook) {
  const Weather& weather = start.weather;
  io::GlobalFields header{.latitudes = weather.latitudes, .longitudes = weather.longitudes};
  header.times = outlook.hours.value_or(1) * at::arange(1, outlook.steps + 1, at::kDouble);
  header.time_units = outlook.hours.has_value() ? "hours" : "";
  if (weather.has_hours()) {
    header.times += weather.times[start.step];
    header.time_units = weather.time_units;
    header.calendar = weather.calendar;
  }
  if (!header.latitudes.defined()) {
    header.latitudes = (90 - start.grid.colatitudes().rad2deg()).round(10);
    header.longitudes = config.trained_with<double>("first_longitude").value_or(0) +
                        360 * at::arange(weather.nlon, at::kDouble) / weather.nlon;
  }
  for (int64_t member = 0; member < outlook.members; ++member) {
    for (size_t i = 0; i < weather.origins.size(); ++i) {
      io::ChannelOrigin& origin = header.origins.emplace_back(weather.origins[i]);
      header.units.push_back(weather.units[i]);
      if (outlook.members > 1) {
        origin.levels.insert(origin.levels.begin(),
                             {.axis = "member",
                              .label = std::to_string(member),
                              .attributes = {{"standard_name", "realization"}}});
      }
    }
  }
  return header;
}

// [1, channels, nlat, nlon] if the start's file goes on to that step, which counts from 1.
std::optional<Tensor> truth_at(const Start& start, const Outlook& outlook, int64_t step) {
  const Weather& weather = start.weather;
  const Tensor& clock = weather.has_hours() ? weather.times : weather.steps;
  const double span =
      weather.has_hours() ? outlook.hours.value_or(0) : static_cast<double>(outlook.lead);
  const Tensor miss =
      ((clock - clock[start.step]).to(at::kDouble) - span * static_cast<double>(step)).abs();
  // The later steps of a forecast or of an ensemble are no truth.
  if (start.fields.size(0) > 1 || weather.made_by.starts_with(kSource) ||
      miss.min().item<double>() > 1e-3 * span) {
    return std::nullopt;
  }
  return weather.read(miss.argmin().item<int64_t>(), 1);
}

size_t hash_of(const Tensor& fields) {
  const Tensor values = fields.nan_to_num().contiguous();
  return std::hash<std::string_view>()(
      {static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
}

// Gathers the scores and the pictures, so that no step need stay in memory.
class Review {
 public:
  Review(const Start& start, const Outlook& outlook, const Tensor& climate)
      : scores(start.grid, outlook.steps, outlook.members, climate.size(0)),
        spectra(start.grid, climate),
        maps{{"start, " + start.weather.names.front(), start.fields[0][0]}},
        start_(&start),
        outlook_(outlook) {}

  // `members` is [members, channels, nlat, nlon].
  void add(int64_t step, const Tensor& members) {
    const Tensor first = start_->fields.to(members.device());
    std::optional<Tensor> truth = truth_at(*start_, outlook_, step);
    if (truth.has_value()) {
      truth = truth->to(members.device());
      scores.add(step - 1, members.unsqueeze(0), first, *truth);
    }
    const bool is_ensemble = outlook_.members > 1;
    const std::string when = ", " + lead_time(step, outlook_.hours);
    if (step == 1 || step == (outlook_.steps + 1) / 2 || step == outlook_.steps) {
      maps.push_back({(is_ensemble ? "member 0" : "forecast") + when, members[0][0].cpu()});
    }
    if (step < outlook_.steps) {
      return;
    }
    spectra.add((is_ensemble ? "members" : "forecast") + when, members);
    spectra.add("start", first);
    if (is_ensemble) {
      spectra.add("their mean", members.mean(0));
      maps.push_back({"mean" + when, members.select(1, 0).mean(0)});
      maps.push_back({"spread" + when, members.select(1, 0).std(0), true});
    }
    if (truth.has_value()) {
      spectra.add("truth" + when, *truth);
      maps.push_back({"truth" + when, (*truth)[0][0]});
    }
  }

  Scorecard scores;
  Spectra spectra;
  std::vector<Map> maps;

 private:
  const Start* start_;
  Outlook outlook_;
};

// Returns the names of those that were written.
std::vector<std::string> draw_pictures(const std::filesystem::path& forecast, const Review& review,
                                       const Start& start, const Outlook& outlook) {
  using Path = const std::filesystem::path&;
  std::vector<std::string> names;
  const auto draw = [&](const char* ending, const FileWriter& write) {
    const std::filesystem::path path =
        write_new_file(forecast.parent_path() / (forecast.stem().string() + ending), write);
    if (std::filesystem::exists(path)) {
      names.push_back(path);
    }
  };
  draw("_maps.png", [&](Path path) { draw_maps(path, review.maps, start.grid); });
  draw("_spectrum.svg", [&](Path path) { draw_chart(path, review.spectra.chart(start.weather)); });
  if (!review.scores.is_empty()) {
    draw("_error.svg",
         [&](Path path) { draw_chart(path, review.scores.chart(start.weather, outlook.hours)); });
  }
  return names;
}

}  // namespace

void predict(const cxxopts::ParseResult& arguments) {
  const RunOptions options(arguments);
  TORCH_CHECK(options.weights.has_value(), "--predict needs --weights");
  const c10::DeviceGuard on_device(options.device);
  const at::NoGradGuard no_gradient;
  const SavedRun weights = SavedRun::read_weights(*options.weights);
  Configuration config(arguments, weights);
  const std::string kind = choose_network(config);
  const std::optional<c10::ScalarType> amp =
      amp_dtype(text_option(arguments, "amp").value_or("off"));
  const Start start = read_start(config, arguments);
  const Weather& weather = start.weather;
  const Outlook outlook = read_outlook(config, arguments, start);
  const Design design =
      read_design(config, arguments, kind, weather, outlook.members > start.fields.size(0));
  const Tensor unknown = at::zeros_like(start.fields[0], at::kDouble);
  Forecaster model(design, start.grid, weather.longitudes, {unknown, unknown}, options.device);
  weights.load_into(model);
  model.eval();
  const Tensor seconds =
      design.has_zenith ? weather.seconds().slice(0, start.step, start.step + 1).to(options.device)
                        : Tensor();
  // With the start's values, so that a forecast that is carried on draws new noise.
  at::manual_seed(c10::get_hash(integer_option(arguments, "seed", 0), hash_of(start.fields)));

  const Tensor first = start.fields.to(options.device).expand({outlook.members, -1, -1, -1});
  Rollout rollout(model, first.unsqueeze(0), seconds, outlook.hours.value_or(0),
                  integer_option(arguments, "batch-size", 1));
  Review review(start, outlook, model.climate);
  io::NetcdfWriteOptions contents{
      .attributes = {{"source", kSource + kind}, {"history", "forecast from " + weather.name}}};
  if (weather.epoch_hours.has_value()) {
    contents.reference_time = weather.times[start.step].item<double>();
  }
  contents.values_at = [&](int64_t done) {
    Tensor members = [&] {
      const train::AutocastGuard autocast(options.device.type(), amp);
      return rollout.next()[0];
    }();
    TORCH_CHECK(members.isfinite().all().item<bool>(), "the forecast is not finite in step ",
                done + 1, "; ask for fewer --steps, or train with a longer --rollout");
    members = members.masked_fill(first.isnan(), std::numeric_limits<float>::quiet_NaN());
    review.add(done + 1, members);
    return members.flatten(0, 1);
  };
  const std::filesystem::path forecast =
      write_new_file(options.out / "forecast.nc", [&](const std::filesystem::path& path) {
        io::write_netcdf(path, header_of(config, start, outlook), contents);
      });

  nlohmann::ordered_json result{{"start", weather.name},
                                {"from", start.step},
                                {"model", kind},
                                {"ensemble", outlook.members},
                                {"steps", outlook.steps},
                                {"channels", weather.names},
                                {"forecast", forecast.string()},
                                {"pictures", draw_pictures(forecast, review, start, outlook)}};
  if (outlook.hours.has_value()) {
    result["lead_hours"] = *outlook.hours;
  }
  if (!review.scores.is_empty()) {
    result["by_step"] = review.scores.by_step();
  }
  std::cout << to_text(result) << '\n';
}

}  // namespace offgrid::examples
