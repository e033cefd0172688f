#include "train_sphere/weather.h"

#include <numbers>

#include <ATen/ATen.h>

#include "offgrid/io/netcdf.h"
#include "offgrid/io/npy.h"
#include "offgrid/ops/sphere.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

constexpr double kPi = std::numbers::pi;

// [..., 3] on the unit sphere.
Tensor directions(const Tensor& colatitude, const Tensor& longitude) {
  return at::stack(at::broadcast_tensors({colatitude.sin() * longitude.cos(),
                                          colatitude.sin() * longitude.sin(), colatitude.cos()}),
                   -1);
}

Weather read_array(const std::filesystem::path& path) {
  const Tensor stored = io::read_npy(path);
  TORCH_CHECK((stored.dim() == 3 || stored.dim() == 4) && stored.numel() > 0, path.string(),
              ": must be [time, channel, latitude, longitude] or [time, latitude, longitude], but "
              "has shape ",
              stored.sizes());
  const Tensor fields = (stored.dim() == 3 ? stored.unsqueeze(1) : stored).to(at::kFloat);
  if (const Tensor infinite = fields.isinf().nonzero(); infinite.size(0) > 0) {
    TORCH_CHECK(false, path.string(), ": has ", infinite.size(0),
                " values that are infinite in float32; the first is at "
                "[time, channel, latitude, longitude] = ",
                at::IntArrayRef(infinite[0].contiguous().const_data_ptr<int64_t>(), 4));
  }
  std::vector<std::string> channels(fields.size(1));
  for (size_t i = 0; i < channels.size(); ++i) {
    channels[i] = "channel " + std::to_string(i);
  }
  return {.name = path.filename(),
          .fields = fields,
          .steps = at::arange(fields.size(0), at::kLong),
          .channels = channels};
}

}  // namespace

std::optional<std::string> grid_with(const Tensor& latitudes) {
  const int64_t rows = latitudes.numel();
  for (const char* kind : {"equiangular", "cell-centred", "driscoll-healy", "legendre-gauss",
                           "lobatto", "equiangular-trapezoidal"}) {
    const Tensor expected = 90 - ops::SphereGrid(rows, 1, kind).colatitudes().rad2deg();
    if ((latitudes - expected).abs().max().item<double>() <
        0.02 * 180 / static_cast<double>(rows)) {
      return kind;
    }
  }
  // The caps beyond the first and last rows may be about as wide as a gap between rows.
  const Tensor gaps = -latitudes.diff();
  const bool is_global =
      gaps.min().item<double>() > 0 &&
      (90 - at::minimum(latitudes[0], -latitudes[-1]) <= 1.5 * gaps.max()).item<bool>();
  return is_global ? std::optional(kOwnGrid) : std::nullopt;
}

Weather generate_weather() {
  constexpr int64_t kSteps = 600;
  constexpr int64_t kSystems = 680;
  constexpr double kLifetime = 24;  // in steps
  const ops::SphereGrid grid(33, 64);
  const auto uniform = [](double low, double high) {
    return at::empty({kSystems}).uniform_(low, high);
  };
  const Tensor peak_time = uniform(-kLifetime, kSteps + kLifetime);
  const Tensor colatitude = uniform(-0.95, 0.95).acos();
  const Tensor longitude = uniform(0, 2 * kPi);
  const Tensor strength = uniform(6, 14) * uniform(-1, 1).sign();
  const Tensor size = uniform(0.16, 0.28);
  // Westerlies in the middle latitudes and easterlies in the tropics, in radians for each step.
  const Tensor wind = 0.16 * (2 * colatitude).sin().square() - 0.06;

  const Tensor cells = directions(grid.colatitudes().to(at::kFloat).unsqueeze(1),
                                  at::arange(grid.nlon()) * 2 * kPi / grid.nlon());
  std::vector<Tensor> steps;
  steps.reserve(kSteps);
  for (int64_t step = 0; step < kSteps; ++step) {
    const Tensor alive = ((step - peak_time).abs() < 2 * kLifetime).nonzero().squeeze(1);
    const auto of = [&](const Tensor& property) { return property.index_select(0, alive); };
    const Tensor age = step - of(peak_time);
    const Tensor centres = directions(of(colatitude), of(longitude) + of(wind) * age);
    const Tensor spread = (1 - cells.matmul(centres.t())) / of(size).square();
    const Tensor bumps =
        of(strength) * (-spread - (2 * age / kLifetime).square()).clamp_min(-30).exp();
    steps.push_back(at::stack({bumps.sum(2), (bumps * (spread - 1)).sum(2) / 4}));
  }
  return {.name = "generated",
          .fields = at::stack(steps),
          .steps = at::arange(kSteps, at::kLong),
          .channels = {"pressure", "vorticity"}};
}

bool is_array(const std::filesystem::path& path) {
  return path.extension() == ".npy" || path.extension() == ".NPY";
}

Weather read_weather(const std::filesystem::path& path, const std::vector<std::string>& variables) {
  if (is_array(path)) {
    TORCH_CHECK(variables.empty(), "--variable is for NetCDF files");
    return read_array(path);
  }
  const io::GlobalFields file = io::read_netcdf(path, variables);
  Weather weather{.name = path.filename(),
                  .fields = file.values,
                  .steps = file.steps,
                  .channels = file.names,
                  .units = file.units,
                  .stored_levels = file.stored_levels,
                  .latitudes = file.latitudes};
  if (file.time_units.starts_with("hours") && file.steps.numel() > 1) {
    weather.step_hours = ((file.times[-1] - file.times[0]) / file.steps[-1]).item<double>();
  }
  return weather;
}

}  // namespace offgrid::examples
