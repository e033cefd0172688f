#include "train_sphere/chains.h"

#include <algorithm>

#include <ATen/ATen.h>

namespace offgrid::examples {
namespace {

using at::Tensor;

Tensor coverage_of(const Problem& problem, const Tensor& times, const char* stretch) {
  const Weather& weather = problem.weather;
  const Tensor gaps = at::zeros({std::ssize(weather.names), weather.nlat, weather.nlon}, at::kInt);
  const auto ends = times.accessor<int64_t, 2>();
  const auto has_gaps = problem.survey.has_gaps.accessor<bool, 1>();
  for (int64_t chain = 0; chain < times.size(0); ++chain) {
    if (has_gaps[ends[chain][0]] || has_gaps[ends[chain][1]]) {
      gaps.add_(weather.read(ends[chain][0], 1)[0].isnan() |
                weather.read(ends[chain][1], 1)[0].isnan());
    }
  }
  for (int64_t channel = 0; channel < gaps.size(0); ++channel) {
    TORCH_CHECK(gaps[channel].min().item<int64_t>() < times.size(0), weather.name, ": '",
                weather.names[channel], "' cannot be used: in the ", stretch,
                ", none of its cells has two values that are --lead apart. Choose other fields "
                "with --variable, or merge those that each cover a part of the time");
  }
  return 1 - ops::quadrature_s2(gaps.to(at::kDouble) / times.size(0), problem.grid,
                                /*normalize=*/true);
}

Chains chains_within(const Problem& problem, int64_t first, int64_t last, int64_t length,
                     int64_t needed, const char* stretch) {
  const Weather& weather = problem.weather;
  const Tensor steps = weather.steps.slice(0, first, last);
  const int64_t lead = std::min(problem.lead, weather.steps[-1].item<int64_t>() + 1);
  const Tensor later =
      steps.unsqueeze(1) + lead * at::arange(1 + std::min(length, last - first), at::kLong);
  const Tensor exists = at::isin(later, steps);
  const Tensor starts =
      (exists.slice(1, 0, 1 + std::min(needed, last - first)).all(1)).nonzero().flatten();
  const std::optional<double> hours = weather.step_hours();
  TORCH_CHECK(
      starts.numel() > 0, weather.name, ": has ", weather.steps.numel(),
      " time steps, too few for --lead ", problem.lead,
      needed > 1 ? c10::str(" and --rollout ", needed, ": no more than ", needed) : ": no two",
      " in the ", stretch, needed > 1 ? " follow each other" : " are", " that far apart",
      hours ? c10::str(", at ", *hours, " hours a step") : "");
  const Tensor times =
      (first + at::searchsorted(steps, later)).masked_fill(~exists, -1).index_select(0, starts);
  const auto longest = (times >= 0).any(0).nonzero().max().item<int64_t>();
  return {.times = times.slice(1, 0, 1 + longest),
          .coverage = coverage_of(problem, times, stretch)};
}

}  // namespace

Chains training_chains(const Problem& problem, int64_t length) {
  return chains_within(problem, 0, problem.train_steps, length, length, "first four fifths");
}

Chains test_chains(const Problem& problem, int64_t length) {
  return chains_within(problem, problem.train_steps, problem.weather.steps.numel(), length, 1,
                       "last fifth");
}

Archive::Archive(const Weather& weather, at::Device device)
    : weather_(&weather),
      device_(device),
      resident_(weather.values.defined() ? weather.values.to(device) : Tensor()),
      seconds_(weather.seconds()) {
  if (seconds_.defined()) {
    seconds_ = seconds_.to(index_device());
  }
}

Tensor Archive::fields(const Tensor& times) const {
  if (is_on_device()) {
    return resident_.index_select(0, times);
  }
  std::vector<Tensor> steps;
  for (const Tensor& time : times.unbind()) {
    steps.push_back(weather_->read(time.item<int64_t>(), 1));
  }
  return at::cat(steps).to(device_);
}

Tensor Archive::seconds(const Tensor& times) const {
  return seconds_.defined() ? seconds_.index_select(0, times).to(device_) : Tensor();
}

}  // namespace offgrid::examples
