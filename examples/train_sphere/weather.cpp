#include "train_sphere/weather.h"

#include <algorithm>
#include <numbers>
#include <numeric>
#include <set>
#include <utility>

#include <ATen/ATen.h>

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

// [time, channel, latitude, longitude].
std::vector<int64_t> array_shape(const std::filesystem::path& path) {
  std::vector<int64_t> shape = io::read_npy_shape(path);
  TORCH_CHECK((shape.size() == 3 || shape.size() == 4) && std::ranges::min(shape) > 0,
              path.string(),
              ": must be [time, channel, latitude, longitude] or [time, latitude, longitude], but "
              "has shape ",
              at::IntArrayRef(shape));
  if (shape.size() == 3) {
    shape.insert(shape.begin() + 1, 1);
  }
  return shape;
}

struct ArrayFile {
  [[nodiscard]] Tensor read(int64_t first, int64_t count) const {
    TORCH_CHECK(std::filesystem::last_write_time(path) == written && array_shape(path) == shape,
                path.string(), ": has changed since it was first opened");
    Tensor fields = io::read_npy_rows(path, first, count)
                        .to(at::kFloat)
                        .view({count, shape[1], shape[2], shape[3]});
    if (const Tensor infinite = fields.isinf().nonzero(); infinite.size(0) > 0) {
      infinite[0][0] += first;
      TORCH_CHECK(false, path.string(),
                  ": has a value that is infinite in float32, at "
                  "[time, channel, latitude, longitude] = ",
                  at::IntArrayRef(infinite[0].contiguous().const_data_ptr<int64_t>(), 4));
    }
    return fields;
  }

  std::filesystem::path path;
  std::vector<int64_t> shape = array_shape(path);
  std::filesystem::file_time_type written = std::filesystem::last_write_time(path);
};

Weather open_arrays(const Paths& paths) {
  // Nothing says that one array goes on where another ends, so no forecast spans two.
  constexpr int64_t kApart = int64_t{1} << 40U;
  std::vector<ArrayFile> files;
  std::vector<Tensor> steps;
  for (const std::filesystem::path& path : paths) {
    files.push_back({.path = path});
    const at::IntArrayRef own = files.back().shape;
    const at::IntArrayRef usual = files.front().shape;
    TORCH_CHECK(own.slice(1) == usual.slice(1), path.string(),
                ": has [channel, latitude, longitude] = ", own.slice(1), ", but ",
                paths.front().string(), " has ", usual.slice(1));
    steps.push_back(at::arange(own[0], at::kLong) + kApart * std::ssize(steps));
  }
  Weather weather;
  weather.has_names = false;
  weather.steps = at::cat(steps);
  weather.nlat = files.front().shape[2];
  weather.nlon = files.front().shape[3];
  for (int64_t i = 0; i < files.front().shape[1]; ++i) {
    weather.names.push_back(c10::str("channel ", i));
    weather.origins.push_back({.variable = c10::str("channel_", i)});
  }
  weather.source = [files](int64_t first, int64_t count) {
    std::vector<Tensor> parts;
    for (const ArrayFile& file : files) {
      const int64_t begin = std::max<int64_t>(first, 0);
      if (const int64_t end = std::min(first + count, file.shape[0]); begin < end) {
        parts.push_back(file.read(begin, end - begin));
      }
      first -= file.shape[0];
    }
    return parts.size() == 1 ? parts.front() : at::cat(parts);
  };
  return weather;
}

Weather open_netcdf(const Paths& paths, const std::vector<std::string>& variables) {
  const io::NetcdfSeries series(paths, variables);
  Weather weather{series.header()};
  weather.nlat = weather.latitudes.numel();
  weather.nlon = weather.longitudes.numel();
  weather.source = [series](int64_t first, int64_t count) { return series.read(first, count); };
  return weather;
}

Weather with_all_channels(Weather weather) {
  weather.units.resize(weather.names.size());
  weather.stored_levels.resize(weather.names.size());
  weather.places.resize(weather.names.size());
  std::iota(weather.places.begin(), weather.places.end(), 0);
  return weather;
}

}  // namespace

Tensor Weather::read(int64_t first, int64_t count) const {
  return values.defined() ? values.narrow(0, first, count)
                          : source(first, count).index_select(1, at::tensor(places));
}

void Weather::select_channels(const std::vector<int64_t>& order) {
  const auto select = [&](auto& list) {
    const auto all = std::exchange(list, {});
    for (const int64_t channel : order) {
      list.push_back(all[channel]);
    }
  };
  select(names);
  select(units);
  select(stored_levels);
  select(origins);
  select(places);
}

std::optional<double> Weather::step_hours() const {
  return has_hours() && steps.numel() > 1
             ? std::optional(((times[-1] - times[0]) / steps[-1]).item<double>())
             : std::nullopt;
}

Tensor Weather::seconds() const {
  const bool is_real =
      calendar.empty() || calendar == "standard" || calendar.ends_with("gregorian");
  return is_real && epoch_hours.has_value() ? 3600 * (times + *epoch_hours) : Tensor();
}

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
  const Tensor sign = uniform(-1, 1).sign();  // apart, since compilers order two draws differently
  const Tensor strength = uniform(6, 14) * sign;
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
  Weather weather;
  weather.name = "generated";
  weather.names = {"pressure", "vorticity"};
  weather.origins = {{.variable = "pressure"}, {.variable = "vorticity"}};
  weather.steps = at::arange(kSteps, at::kLong);
  weather.nlat = grid.nlat();
  weather.nlon = grid.nlon();
  weather.source = [fields = at::stack(steps)](int64_t first, int64_t count) {
    return fields.narrow(0, first, count);
  };
  return with_all_channels(std::move(weather));
}

bool is_array(const std::filesystem::path& path) {
  return path.extension() == ".npy" || path.extension() == ".NPY";
}

Weather open_weather(const Paths& paths, const std::vector<std::string>& variables) {
  const bool are_arrays = is_array(paths.front());
  std::set<std::filesystem::path> seen;
  for (const std::filesystem::path& path : paths) {
    TORCH_CHECK(is_array(path) == are_arrays, path.string(), ": cannot be joined with ",
                paths.front().string(), ", since only one of them is a .npy array");
    // It would put training steps among the test steps.
    TORCH_CHECK(seen.insert(std::filesystem::weakly_canonical(path)).second, path.string(),
                ": is named twice");
  }
  TORCH_CHECK(!are_arrays || variables.empty(), "--variable is for NetCDF files");
  Weather weather = are_arrays ? open_arrays(paths) : open_netcdf(paths, variables);
  weather.name = paths.front().filename();
  if (paths.size() > 1) {
    weather.name += c10::str(" and ", paths.size() - 1, " more");
  }
  return with_all_channels(std::move(weather));
}

}  // namespace offgrid::examples
