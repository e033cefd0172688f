// How good forecasts are, against their lead time and their scale. All means are by area.
#pragma once

#include <optional>

#include <nlohmann/json.hpp>

#include "offgrid/ops/harmonics.h"

#include "train_sphere/chart.h"
#include "train_sphere/weather.h"

namespace offgrid::examples {

class Scorecard {
 public:
  Scorecard(ops::SphereGrid grid, int64_t steps, int64_t members, int64_t channels);

  // `forecasts` are [B, members, channels, nlat, nlon], and the others lack the members. A cell
  // counts if neither of those is NaN. `step` counts from 0.
  void add(int64_t step, const at::Tensor& forecasts, const at::Tensor& start,
           const at::Tensor& truth);

  [[nodiscard]] bool is_empty() const;
  // Each score as [step][channel], which is null where nothing counted.
  [[nodiscard]] nlohmann::ordered_json by_step() const;
  // The same for the first step alone.
  [[nodiscard]] nlohmann::ordered_json first_step() const;
  [[nodiscard]] Chart chart(const Weather& weather, std::optional<double> step_hours) const;

 private:
  // Names, and values [steps, channels].
  [[nodiscard]] std::vector<std::pair<std::string, at::Tensor>> scores() const;

  ops::SphereGrid grid_;
  int64_t members_;
  at::Tensor sums_;  // float64 [steps, kinds of sum, channels]
};

// Up to the degree that the grid resolves, or to 360, since the tables grow with its square.
ops::HarmonicPlan spectrum_plan(const ops::SphereGrid& grid);

// The variance of departures from the climate, in each degree of the spherical harmonics.
class Spectra {
 public:
  Spectra(const ops::SphereGrid& grid, at::Tensor climate);

  // Adds [.., channels, nlat, nlon] to the mean of the curve with this name. NaN is no departure.
  void add(const std::string& name, const at::Tensor& fields);
  [[nodiscard]] Chart chart(const Weather& weather) const;

 private:
  ops::HarmonicPlan plan_;
  at::Tensor climate_;
  std::vector<Chart::Curve> sums_;
  std::vector<int64_t> counts_;
};

// Such as "24 h", or "step 1" if the length of a step is unknown.
std::string lead_time(int64_t steps, std::optional<double> step_hours);

}  // namespace offgrid::examples
