// Chooses a file's fields, and lays out their axes in our order.
#include "offgrid/io/netcdf.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <numeric>
#include <optional>
#include <ranges>
#include <utility>

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <unistd.h>

#include "io/netcdf/roles.h"
#include "io/netcdf/time.h"
#include "io/netcdf/values.h"

namespace offgrid::io {
namespace {

using Variable = NetcdfFile::Variable;

// The file's index for each of ours.
using Order = std::vector<size_t>;

Order as_stored(size_t count) {
  Order order(count);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

template <class Value, class Compare = std::ranges::less>
Order sort(std::vector<Value>& values, Compare compare = {}) {
  Order order = as_stored(values.size());
  std::ranges::sort(order, compare, [&](size_t i) -> const Value& { return values[i]; });
  std::ranges::sort(values, compare);
  return order;
}

std::vector<int64_t> offsets_along(const Order& order, size_t length, int64_t stride) {
  std::vector<int64_t> offsets(length, kDropped);
  for (int64_t i = 0; i < std::ssize(order); ++i) {
    offsets[order[i]] = i * stride;
  }
  return offsets;
}

std::vector<Variable> choose_fields(const NetcdfFile& file, const AxisRoles& roles,
                                    const std::vector<std::string>& names) {
  std::vector<Variable> fields = file.variables();
  std::erase_if(fields, [&](const Variable& variable) { return !roles.is_field(variable); });
  TORCH_CHECK(!fields.empty(), file.name(),
              ": has no variable with both a latitude and a longitude axis");
  std::string known;
  for (const Variable& field : fields) {
    known += (known.empty() ? "" : ", ") + field.name;
  }
  std::vector<Variable> chosen;
  for (const std::string& name : names) {
    const auto found = std::ranges::find(fields, name, &Variable::name);
    TORCH_CHECK(found != fields.end(), file.name(), ": has no field '", name, "'; its fields are ",
                known);
    chosen.push_back(*found);
  }
  return names.empty() ? fields : chosen;
}

// Positions among a field's dimensions.
struct FieldAxes {
  std::optional<size_t> time;
  std::vector<size_t> levels;
  size_t latitude;
  size_t longitude;
};

FieldAxes axes_of(const NetcdfFile& file, const AxisRoles& roles, const Variable& field) {
  const auto dimension = [&](size_t axis) { return file.dimension(field.dimensions[axis]); };
  const std::string where = file.name() + ": '" + field.name + "'";
  TORCH_CHECK(file.value_count(field) > 0, where, " has no values");
  const std::vector<size_t> unknown = roles.axes(field, Role::kUnknown);
  TORCH_CHECK(unknown.empty(), where, " has the axis '", dimension(unknown.front()).name,
              "', which could be time or levels; name it 'time' or 'level', or give its coordinate "
              "the attribute axis = \"T\" or \"Z\"");
  std::vector<size_t> times = roles.axes(field, Role::kTime);
  std::ranges::stable_partition(times, [&](size_t axis) { return dimension(axis).length > 1; });
  TORCH_CHECK(times.size() < 2 || dimension(times[1]).length == 1, where, " has two time axes, '",
              dimension(times[0]).name, "' and '", dimension(times[1]).name,
              "', and either could be its steps; keep one index of the other, or give that one's "
              "coordinate the attribute axis = \"Z\" to make it channels");
  return {.time = times.empty() ? std::nullopt : std::optional(times.front()),
          .levels = roles.axes(field, Role::kLevel),
          .latitude = roles.axes(field, Role::kLatitude).front(),
          .longitude = roles.axes(field, Role::kLongitude).front()};
}

struct GridAxis {
  std::vector<double> degrees;
  Order order;
};

GridAxis read_latitudes(const NetcdfFile& file, const Variable& coordinate) {
  std::vector<double> degrees = read_coordinate(file, coordinate);
  const Order order = sort(degrees, std::greater());
  TORCH_CHECK(degrees.front() <= 90.001 && degrees.back() >= -90.001 &&
                  std::ranges::adjacent_find(degrees) == degrees.end(),
              file.name(), ": its latitudes must be distinct and within 90 degrees of the equator");
  return {.degrees = degrees, .order = order};
}

GridAxis read_longitudes(const NetcdfFile& file, const Variable& coordinate) {
  std::vector<double> degrees = read_coordinate(file, coordinate);
  // Room for coordinates that were rounded to float32, or to a few decimals.
  const double slack = 0.02 * 360 / static_cast<double>(degrees.size());
  // Files that were made for plotting repeat their first column at the end.
  if (std::abs(std::abs(degrees.back() - degrees.front()) - 360) < slack) {
    degrees.pop_back();
  }
  for (double& value : degrees) {
    value -= 360 * std::floor((value + slack) / 360);
  }
  const Order order = sort(degrees);
  const double spacing = 360 / static_cast<double>(degrees.size());
  for (size_t i = 0; i < degrees.size(); ++i) {
    TORCH_CHECK(
        std::abs(degrees[i] - degrees[0] - static_cast<double>(i) * spacing) < slack, file.name(),
        ": its ", degrees.size(),
        " longitudes do not go round the globe in even steps; only global grids can be read");
  }
  return {.degrees = degrees, .order = order};
}

// The fewest digits, and the same whether a file stores 0.995 in float32 or in float64.
std::string label_of(double level) {
  std::array<char, 512> text{};
  char* const last = text.data() + text.size();
  constexpr auto kFixed = std::chars_format::fixed;
  const auto written = level == std::floor(level)
                           ? std::to_chars(text.data(), last, level + 0.0, kFixed)  // never -0
                           : std::to_chars(text.data(), last, static_cast<float>(level), kFixed);
  return {text.data(), written.ptr};
}

struct LevelAxis {
  std::vector<std::string> labels;
  Order order;
};

LevelAxis read_levels(const NetcdfFile& file, const Variable* coordinate, size_t length) {
  LevelAxis levels;
  if (coordinate != nullptr && !coordinate->is_numeric()) {
    levels.labels = read_labels(file, *coordinate);
    levels.order = sort(levels.labels);
  } else {
    std::vector<double> values(length);
    std::iota(values.begin(), values.end(), 0.0);
    values = coordinate != nullptr ? read_coordinate(file, *coordinate) : values;
    levels.order = sort(values);
    std::ranges::transform(values, std::back_inserter(levels.labels), label_of);
  }
  if (coordinate != nullptr) {
    const auto twice = std::ranges::adjacent_find(levels.labels);
    TORCH_CHECK(twice == levels.labels.end(), file.name(), ": '", coordinate->name,
                "' has the level ", *twice, " twice");
  }
  return levels;
}

// Appends the field's channels to `result`, and fills in its level axes in `placement`.
void add_channels(const NetcdfFile& file, const AxisRoles& roles, const Variable& field,
                  std::vector<size_t> axes, int64_t plane, Placement& placement,
                  GlobalFields& result) {
  struct Channel {
    std::string levels;
    int64_t stored = 0;
  };
  const std::vector<size_t> shape = file.shape(field);
  std::vector<int64_t> stored_strides(shape.size());
  int64_t count = 1;
  for (const size_t axis : std::views::reverse(axes)) {
    stored_strides[axis] = std::exchange(count, count * static_cast<int64_t>(shape[axis]));
  }
  // By name, so that the order of several level axes in the file does not matter.
  std::ranges::stable_sort(
      axes, {}, [&](size_t axis) { return file.dimension(field.dimensions[axis]).name; });
  std::vector<Channel> channels(1);
  for (const size_t axis : axes) {
    const Variable* coordinate = roles.coordinate(field.dimensions[axis]);
    if (coordinate == nullptr && shape[axis] == 1) {
      continue;
    }
    const LevelAxis levels = read_levels(file, coordinate, shape[axis]);
    count /= static_cast<int64_t>(shape[axis]);
    placement[axis] = offsets_along(levels.order, shape[axis], count * plane);
    for (const Channel& outer : std::exchange(channels, {})) {
      for (size_t i = 0; i < shape[axis]; ++i) {
        channels.push_back(
            {.levels = outer.levels + (outer.levels.empty() ? "[" : ",") + levels.labels[i],
             .stored =
                 outer.stored + static_cast<int64_t>(levels.order[i]) * stored_strides[axis]});
      }
    }
  }
  for (const Channel& channel : channels) {
    result.names.push_back(field.name + channel.levels + (channel.levels.empty() ? "" : "]"));
    result.stored_levels.push_back(channel.stored);
  }
  result.units.resize(result.names.size(), file.text(field, "units"));
}

// Sets the result's times and steps.
Order read_steps(const NetcdfFile& file, const AxisRoles& roles, std::optional<int> dimension,
                 GlobalFields& result) {
  if (const Variable* coordinate = dimension.has_value() ? roles.coordinate(*dimension) : nullptr) {
    const Times times = read_times(file, *coordinate);
    result.times = at::tensor(times.values, at::kDouble);
    result.time_units = times.units;
    result.steps = at::tensor(times.steps, at::kLong);
    return times.stored;
  }
  result.steps =
      at::arange(dimension.has_value() ? file.dimension(*dimension).length : 1, at::kLong);
  return as_stored(result.steps.numel());
}

// Linux grants more memory than it has, and ends the process when that is written to.
void check_fits_memory(const NetcdfFile& file, double values) {
  const double needed = values * sizeof(float);
  const double memory =
      static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
  TORCH_CHECK(needed <= memory, file.name(), ": its fields would take ", std::ceil(needed / 0x1p30),
              " GiB, and this machine has ", std::floor(memory / 0x1p30),
              "; choose fewer variables, or split the file");
}

}  // namespace

bool has_netcdf() { return true; }

GlobalFields read_netcdf(const std::filesystem::path& path,
                         const std::vector<std::string>& variables) {
  const NetcdfFile file(path);
  const AxisRoles roles(file);
  const std::vector<Variable> fields = choose_fields(file, roles, variables);
  check_written(file, fields);

  std::vector<FieldAxes> axes;
  std::optional<int> time;
  std::optional<std::pair<int, int>> grid;
  double values_in_time = 0;
  double constant_values = 0;
  for (const Variable& field : fields) {
    const FieldAxes& own = axes.emplace_back(axes_of(file, roles, field));
    const std::pair own_grid(field.dimensions[own.latitude], field.dimensions[own.longitude]);
    TORCH_CHECK(grid.value_or(own_grid) == own_grid, file.name(), ": '", field.name,
                "' is on another grid than the first field; choose variables of one grid");
    grid = own_grid;
    if (own.time.has_value()) {
      const int own_time = field.dimensions[*own.time];
      TORCH_CHECK(
          time.value_or(own_time) == own_time, file.name(), ": '", field.name,
          "' has another time axis than the fields before it; choose variables that share one");
      time = own_time;
    }
    (own.time.has_value() ? values_in_time : constant_values) += file.value_count(field);
  }
  const int64_t steps = time.has_value() ? file.dimension(*time).length : 1;
  check_fits_memory(file, values_in_time + constant_values * static_cast<double>(steps));

  const auto first_coordinate = [&](size_t axis) {
    return *roles.coordinate(fields[0].dimensions[axis]);
  };
  const GridAxis rows = read_latitudes(file, first_coordinate(axes[0].latitude));
  const GridAxis columns = read_longitudes(file, first_coordinate(axes[0].longitude));
  const int64_t nlat = std::ssize(rows.order);
  const int64_t nlon = std::ssize(columns.order);
  GlobalFields result{.latitudes = at::tensor(rows.degrees, at::kDouble),
                      .longitudes = at::tensor(columns.degrees, at::kDouble)};
  const Order step_order = read_steps(file, roles, time, result);

  std::vector<Placement> placements;
  std::vector<int64_t> first_channels{0};
  for (size_t i = 0; i < fields.size(); ++i) {
    // Axes of length 1 stay at offset 0.
    Placement& placement =
        placements.emplace_back(fields[i].dimensions.size(), std::vector<int64_t>{0});
    add_channels(file, roles, fields[i], axes[i].levels, nlat * nlon, placement, result);
    first_channels.push_back(std::ssize(result.names));
  }
  result.values = at::empty({steps, std::ssize(result.names), nlat, nlon}, at::kFloat);
  for (size_t i = 0; i < fields.size(); ++i) {
    const auto lay_out = [&](size_t axis, const Order& order, int64_t stride) {
      placements[i][axis] = offsets_along(order, file.shape(fields[i])[axis], stride);
    };
    lay_out(axes[i].latitude, rows.order, nlon);
    lay_out(axes[i].longitude, columns.order, 1);
    const std::optional<size_t> time_axis = axes[i].time;
    if (time_axis.has_value()) {
      lay_out(*time_axis, step_order, std::ssize(result.names) * nlat * nlon);
    }
    const at::Tensor channels = result.values.slice(1, first_channels[i], first_channels[i + 1]);
    read_field(file, fields[i], std::exchange(placements[i], {}),
               channels.mutable_data_ptr<float>());
    if (!time_axis.has_value()) {
      channels.slice(0, 1).copy_(channels[0]);
    }
  }
  return result;
}

}  // namespace offgrid::io
