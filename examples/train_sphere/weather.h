// A sequence of global fields, generated or in files that are read as needed.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "offgrid/io/netcdf.h"

namespace offgrid::examples {

using Paths = std::vector<std::filesystem::path>;

// Arrays and generated data have only `names`, `units`, `origins` and `steps`. `values` is defined
// once all of them are in memory.
struct Weather : io::GlobalFields {
  // float32 [count, channels, nlat, nlon], with NaN where missing.
  [[nodiscard]] at::Tensor read(int64_t first, int64_t count) const;
  void select_channels(const std::vector<int64_t>& order);

  [[nodiscard]] int64_t step_values() const { return std::ssize(names) * nlat * nlon; }
  [[nodiscard]] bool has_hours() const { return time_units.starts_with("hours"); }
  [[nodiscard]] std::optional<double> step_hours() const;
  // float64 [times], since 1970. Undefined without dates in the real calendar.
  [[nodiscard]] at::Tensor seconds() const;

  std::string name;
  bool has_names = true;  // an array's channels have only places
  int64_t nlat = 0;
  int64_t nlon = 0;
  std::function<at::Tensor(int64_t first, int64_t count)> source;
  std::vector<int64_t> places;  // of the channels, among those of `source`
};

// Highs and lows that ride on jet streams, as they grow and fade, on an equiangular grid.
Weather generate_weather();

// Whether `path` is a .npy array. Anything else is NetCDF.
bool is_array(const std::filesystem::path& path);

Weather open_weather(const Paths& paths, const std::vector<std::string>& variables);

// Of a global grid whose latitudes follow no named rule.
constexpr const char* kOwnGrid = "own";

// The kind of grid that has these latitudes, in degrees. None if they do not span the globe.
std::optional<std::string> grid_with(const at::Tensor& latitudes);

}  // namespace offgrid::examples
