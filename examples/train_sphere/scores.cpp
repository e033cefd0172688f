#include "train_sphere/scores.h"

#include <algorithm>
#include <map>
#include <numbers>
#include <utility>

#include <ATen/ATen.h>

#include "offgrid/ops/crps.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

// Of the members' mean, but for the last two.
enum Sum : uint8_t { kArea, kSquared, kAbsolute, kPersistence, kCrps, kVariance, kSums };

std::vector<double> listed(const Tensor& values) {
  const Tensor plain = values.contiguous();
  return {plain.const_data_ptr<double>(), plain.const_data_ptr<double>() + plain.numel()};
}

std::vector<std::string> panels_of(const Weather& weather, bool are_squared) {
  std::vector<std::string> panels = weather.names;
  for (size_t i = 0; i < panels.size(); ++i) {
    if (const std::string& units = weather.units[i]; !units.empty()) {
      panels[i] += are_squared ? ", (" + units + ")\u00b2" : ", " + units;
    }
  }
  return panels;
}

}  // namespace

Scorecard::Scorecard(ops::SphereGrid grid, int64_t steps, int64_t members, int64_t channels)
    : grid_(std::move(grid)),
      members_(members),
      sums_(at::zeros({steps, kSums, channels}, at::kDouble)) {}

void Scorecard::add(int64_t step, const Tensor& forecasts, const Tensor& start,
                    const Tensor& truth) {
  const Tensor is_missing = start.isnan() | truth.isnan();
  const auto add_to = [&](Sum sum, const Tensor& values) {
    sums_[step][sum] += ops::quadrature_s2(values.to(at::kDouble).masked_fill(is_missing, 0), grid_,
                                           /*normalize=*/true)
                            .sum(0)
                            .cpu();
  };
  const Tensor errors = forecasts - truth.unsqueeze(1);
  const Tensor error = errors.mean(1, /*keepdim=*/false, at::kDouble);
  add_to(kArea, at::ones_like(error));
  add_to(kSquared, error.square());
  add_to(kAbsolute, error.abs());
  add_to(kPersistence, (start - truth).to(at::kDouble).square());
  if (members_ > 1) {
    add_to(kCrps, ops::pointwise_crps(errors, at::zeros_like(truth)));
    add_to(kVariance, errors.to(at::kDouble).var(1));
  }
}

bool Scorecard::is_empty() const { return sums_.select(1, kArea).sum().item<double>() == 0; }

std::vector<std::pair<std::string, Tensor>> Scorecard::scores() const {
  const auto mean = [&](Sum sum) { return sums_.select(1, sum) / sums_.select(1, kArea); };
  std::vector<std::pair<std::string, Tensor>> scores{
      {"test_rmse", mean(kSquared).sqrt()},
      {"persistence_rmse", mean(kPersistence).sqrt()},
      {"test_mae", mean(kAbsolute)}};
  if (members_ > 1) {
    // As in nn::ensemble_scores, which takes no missing cells.
    const Tensor variance = mean(kVariance);
    const Tensor skill = at::maximum(mean(kSquared) - variance / members_, 1e-6 * variance);
    scores.insert(scores.end(), {{"test_crps", mean(kCrps)},
                                 {"test_spread", variance.sqrt()},
                                 {"test_ssr", at::where(skill == 0, 0, variance / skill).sqrt()}});
  }
  return scores;
}

nlohmann::ordered_json Scorecard::by_step() const {
  nlohmann::ordered_json json;
  for (const auto& [name, values] : scores()) {
    for (const Tensor& step : values.unbind()) {
      json[name].push_back(listed(step));
    }
  }
  return json;
}

nlohmann::ordered_json Scorecard::first_step() const {
  nlohmann::ordered_json json;
  for (const auto& [name, values] : scores()) {
    json[name] = listed(values[0]);
  }
  return json;
}

Chart Scorecard::chart(const Weather& weather, std::optional<double> step_hours) const {
  const std::map<std::string, std::string> shown{
      {"test_rmse", members_ > 1 ? "RMSE of the mean" : "RMSE"},
      {"persistence_rmse", "RMSE of persistence"},
      {"test_crps", "CRPS"},
      {"test_spread", "spread"}};
  Chart chart{.title = "error against lead time",
              .x_label = step_hours.has_value() ? "hours" : "steps of the model",
              .x = step_hours.value_or(1) * at::arange(1, sums_.size(0) + 1, at::kDouble),
              .panels = panels_of(weather, /*are_squared=*/false)};
  for (const auto& [name, values] : scores()) {
    if (shown.contains(name)) {
      chart.curves.push_back({shown.at(name), values.t()});
    }
  }
  return chart;
}

ops::HarmonicPlan spectrum_plan(const ops::SphereGrid& grid) {
  return ops::HarmonicPlan(grid, {.lmax = grid.nlat() > 721 ? std::optional(361) : std::nullopt});
}

Spectra::Spectra(const ops::SphereGrid& grid, Tensor climate)
    : plan_(spectrum_plan(grid)), climate_(std::move(climate)) {}

void Spectra::add(const std::string& name, const Tensor& fields) {
  const Tensor departures = (fields - climate_).nan_to_num().unsqueeze(0).flatten(0, -4);
  const Tensor power = ops::sht(departures, plan_).abs().to(at::kDouble).square().sum(0);
  // Each order but 0 stands for its negative too.
  const Tensor variance = (2 * power.sum(2) - power.select(2, 0)) / (4 * std::numbers::pi);
  const int64_t curve = std::ranges::find(sums_, name, &Chart::Curve::name) - sums_.begin();
  if (curve == std::ssize(sums_)) {
    sums_.push_back({name, at::zeros_like(variance)});
    counts_.push_back(0);
  }
  sums_[curve].values += variance;
  counts_[curve] += departures.size(0);
}

Chart Spectra::chart(const Weather& weather) const {
  Chart chart{.title = "power spectrum of the departure from the training mean",
              .x_label = "degree",
              .x = at::arange(1, plan_.degrees()),
              .is_logarithmic = true,
              .panels = panels_of(weather, /*are_squared=*/true)};
  for (size_t i = 0; i < sums_.size(); ++i) {
    chart.curves.push_back({sums_[i].name, sums_[i].values.slice(1, 1) / counts_[i]});
  }
  return chart;
}

std::string lead_time(int64_t steps, std::optional<double> step_hours) {
  return step_hours.has_value() ? c10::str(static_cast<double>(steps) * *step_hours, " h")
                                : c10::str("step ", steps);
}

}  // namespace offgrid::examples
