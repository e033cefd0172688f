#include "io/netcdf/layout.h"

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
#include "io/text.h"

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
                                    const std::vector<std::string>& names, bool may_lack) {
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
    TORCH_CHECK(found != fields.end() || may_lack, file.name(), ": has no field '", name,
                "'; its fields are ", known);
    if (found != fields.end()) {
      chosen.push_back(*found);
    }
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

// Those that still hold for a forecast of the variable.
TextAttributes description_of(const NetcdfFile& file, const Variable& variable, bool is_axis) {
  TextAttributes attributes{{"long_name", ""}, {"standard_name", ""}};
  if (is_axis) {
    attributes.insert({{"units", ""}, {"positive", ""}, {"axis", ""}});
  }
  for (auto& [name, text] : attributes) {
    text = file.text(variable, name.c_str());
  }
  std::erase_if(attributes, [](const auto& attribute) { return attribute.second.empty(); });
  return attributes;
}

// Appends the field's channels to `result`, and fills in its level axes in `placement`.
void add_channels(const NetcdfFile& file, const AxisRoles& roles, const Variable& field,
                  std::vector<size_t> axes, int64_t plane, Placement& placement,
                  GlobalFields& result) {
  struct Channel {
    ChannelOrigin origin;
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
  std::vector<Channel> channels{
      {.origin = {.variable = field.name,
                  .attributes = description_of(file, field, /*is_axis=*/false)}}};
  for (const size_t axis : axes) {
    const Variable* coordinate = roles.coordinate(field.dimensions[axis]);
    if (coordinate == nullptr && shape[axis] == 1) {
      continue;
    }
    const LevelAxis levels = read_levels(file, coordinate, shape[axis]);
    count /= static_cast<int64_t>(shape[axis]);
    placement[axis] = offsets_along(levels.order, shape[axis], count * plane);
    ChannelOrigin::Level level{.axis = file.dimension(field.dimensions[axis]).name};
    if (coordinate != nullptr) {
      level.is_number = coordinate->is_numeric();
      level.attributes = description_of(file, *coordinate, /*is_axis=*/true);
    }
    for (const Channel& outer : std::exchange(channels, {})) {
      for (size_t i = 0; i < shape[axis]; ++i) {
        Channel& channel = channels.emplace_back(outer);
        level.label = levels.labels[i];
        channel.origin.levels.push_back(level);
        channel.stored += static_cast<int64_t>(levels.order[i]) * stored_strides[axis];
      }
    }
  }
  for (const Channel& channel : channels) {
    result.names.push_back(channel.origin.name());
    result.origins.push_back(channel.origin);
    result.stored_levels.push_back(channel.stored);
  }
  result.units.resize(result.names.size(), file.text(field, "units"));
}

// What is left of a time axis when one step is picked from it. A forecast has the time of its start
// too, which is not the one that its fields hold for.
const Variable* scalar_time(const NetcdfFile& file) {
  const Variable* found = nullptr;
  for (const Variable& variable : file.variables()) {
    if (variable.dimensions.empty() && variable.is_numeric() &&
        lower_case(file.text(variable, "units")).find(" since ") != std::string::npos &&
        has_value(file, variable)) {
      const std::string standard_name = file.text(variable, "standard_name");
      if (variable.name == "valid_time" || standard_name == "time") {
        return &variable;
      }
      found = variable.name == "time" && standard_name.empty() ? &variable : found;
    }
  }
  return found;
}

}  // namespace

void check_fits_memory(const std::string& file, double values) {
  const double needed = values * sizeof(float);
  const double memory =
      static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
  TORCH_CHECK(needed <= memory, file, ": its fields would take ", std::ceil(needed / 0x1p30),
              " GiB, and this machine has ", std::floor(memory / 0x1p30),
              "; choose fewer variables, or read fewer steps at a time");
}

FieldLayout::FieldLayout(const std::filesystem::path& path,
                         const std::vector<std::string>& variables, bool may_lack)
    : name(path.string()) {
  const NetcdfFile file(path);
  written_ = std::filesystem::last_write_time(path);
  const AxisRoles roles(file);
  const std::vector<Variable> fields = choose_fields(file, roles, variables, may_lack);
  if (fields.empty()) {
    return;
  }
  check_written(file, fields);

  std::vector<FieldAxes> axes;
  std::optional<int> time;
  std::optional<std::pair<int, int>> grid;
  int64_t steps = 1;
  double step_values = 0;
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
      steps = file.dimension(own_time).length;
    }
    step_values += file.value_count(field) / static_cast<double>(own.time.has_value() ? steps : 1);
  }
  // The lists of times take about as much as 16 values a step.
  check_fits_memory(name, step_values + 16 * static_cast<double>(steps));

  const auto first_coordinate = [&](size_t axis) {
    return *roles.coordinate(fields[0].dimensions[axis]);
  };
  const GridAxis rows = read_latitudes(file, first_coordinate(axes[0].latitude));
  const GridAxis columns = read_longitudes(file, first_coordinate(axes[0].longitude));
  const int64_t nlon = std::ssize(columns.order);
  header.made_by = file.global_text("source");
  header.latitudes = at::tensor(rows.degrees, at::kDouble);
  header.longitudes = at::tensor(columns.degrees, at::kDouble);
  if (const Variable* coordinate = time.has_value() ? roles.coordinate(*time) : scalar_time(file)) {
    times = read_times(file, *coordinate);
    set_times(header, times);
  } else {
    times.stored = as_stored(steps);
    header.steps = at::arange(steps, at::kLong);
  }

  for (size_t i = 0; i < fields.size(); ++i) {
    const std::vector<size_t> shape = file.shape(fields[i]);
    // Axes of length 1 stay at offset 0.
    Placement placement(shape.size(), std::vector<int64_t>{0});
    const int64_t first_channel = std::ssize(header.names);
    add_channels(file, roles, fields[i], axes[i].levels, std::ssize(rows.order) * nlon, placement,
                 header);
    placement[axes[i].latitude] = offsets_along(rows.order, shape[axes[i].latitude], nlon);
    placement[axes[i].longitude] = offsets_along(columns.order, shape[axes[i].longitude], 1);
    fields_.push_back({.variable = fields[i],
                       .shape = shape,
                       .time_axis = axes[i].time,
                       .placement = std::move(placement),
                       .first_channel = first_channel,
                       .channels = std::ssize(header.names) - first_channel});
  }
}

at::Tensor FieldLayout::read(int64_t first, int64_t count) const {
  const int64_t nlat = header.latitudes.numel();
  const int64_t nlon = header.longitudes.numel();
  const int64_t step_values = std::ssize(header.names) * nlat * nlon;
  check_fits_memory(name, static_cast<double>(step_values) * static_cast<double>(count));
  const NetcdfFile file(name);
  const auto is_unchanged = [&](const Field& field) {
    const auto now = std::ranges::find(file.variables(), field.variable.name, &Variable::name);
    return now != file.variables().end() && now->id == field.variable.id &&
           now->type == field.variable.type && now->dimensions == field.variable.dimensions &&
           file.shape(*now) == field.shape;
  };
  TORCH_CHECK(std::filesystem::last_write_time(name) == written_ &&
                  std::ranges::all_of(fields_, is_unchanged),
              name, ": has changed since it was first opened");

  at::Tensor values = at::empty({count, std::ssize(header.names), nlat, nlon}, at::kFloat);
  const Order steps(times.stored.begin() + first, times.stored.begin() + first + count);
  for (const Field& field : fields_) {
    Placement placement = field.placement;
    if (field.time_axis.has_value()) {
      placement[*field.time_axis] = offsets_along(steps, times.stored.size(), step_values);
    }
    const at::Tensor channels = values.narrow(1, field.first_channel, field.channels);
    read_field(file, field.variable, placement, channels.mutable_data_ptr<float>());
    if (!field.time_axis.has_value()) {
      channels.slice(0, 1).copy_(channels[0]);
    }
  }
  return values;
}

}  // namespace offgrid::io
