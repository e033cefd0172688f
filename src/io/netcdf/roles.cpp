#include "io/netcdf/roles.h"

#include <algorithm>
#include <initializer_list>
#include <string>
#include <string_view>

#include "io/netcdf/time.h"
#include "io/text.h"

namespace offgrid::io {
namespace {

using Variable = NetcdfFile::Variable;
using Words = std::initializer_list<std::string_view>;

bool is_among(std::string_view word, Words words) { return std::ranges::count(words, word) > 0; }

bool contains_any(std::string_view text, Words parts) {
  return std::ranges::any_of(
      parts, [&](std::string_view part) { return text.find(part) != std::string_view::npos; });
}

// degrees_north, degree_N, degreesN and so on.
bool points(std::string units, std::string_view direction) {
  std::erase_if(units, [](char letter) { return letter == '_' || letter == ' '; });
  const std::string_view rest = std::string_view(units).substr(
      std::min(units.size(), units.starts_with("degrees") ? 7UL : 6UL));
  return units.starts_with("degree") && (rest == direction || rest == direction.substr(0, 1));
}

Role role_by_attributes(const NetcdfFile& file, const Variable& variable) {
  const auto text = [&](const char* name) { return lower_case(file.text(variable, name)); };
  const std::string units = text("units");
  const std::string standard_name = text("standard_name");
  if (points(units, "north") || standard_name == "latitude") {
    return Role::kLatitude;
  }
  if (points(units, "east") || standard_name == "longitude") {
    return Role::kLongitude;
  }
  if (contains_any(units, {" since ", " as %y"}) || text("axis") == "t" ||
      is_among(standard_name, {"time", "forecast_reference_time", "forecast_period"})) {
    return Role::kTime;
  }
  const bool is_level =
      text("axis") == "z" || !text("positive").empty() || standard_name == "realization" ||
      is_among(units, {"pa", "hpa", "kpa", "mb", "mbar", "millibar", "millibars"});
  return is_level ? Role::kLevel : Role::kUnknown;
}

Role role_by_name(const std::string& name) {
  if (is_among(name, {"lat", "lats", "latitude"})) {
    return Role::kLatitude;
  }
  if (is_among(name, {"lon", "lons", "longitude"})) {
    return Role::kLongitude;
  }
  if (name.starts_with("time") || name.ends_with("time") || name.starts_with("lead") ||
      contains_any(name, {"_time", "_date", "month", "year", "hour"}) ||
      is_among(name, {"t", "date", "dates", "day", "days", "doy", "week", "weeks", "step", "steps",
                      "forecast_period"})) {
    return Role::kTime;
  }
  const bool is_level =
      contains_any(name, {"lev", "layer", "pres", "isobaric", "height", "altitude", "depth",
                          "sigma", "hybrid", "member", "ensemble", "realization", "channel"}) ||
      is_among(name, {"z", "p", "alt", "ens", "number", "expver", "band", "variable"});
  return is_level ? Role::kLevel : Role::kUnknown;
}

// The variable that is named as its dimension.
Role role_of_namesake(const NetcdfFile& file, const Variable& variable) {
  for (const Role role :
       {role_by_attributes(file, variable), role_by_name(lower_case(variable.name))}) {
    if (role != Role::kUnknown) {
      return role;
    }
  }
  const std::string units = lower_case(file.text(variable, "units"));
  if (seconds_in(units).has_value()) {
    return Role::kTime;
  }
  return is_among(units, {"m", "km", "cm", "meters", "metres"}) ? Role::kLevel : Role::kUnknown;
}

// Any other variable on the dimension. It may be mere data, so fewer names count.
Role role_of_auxiliary(const NetcdfFile& file, const Variable& variable) {
  const std::string name = lower_case(variable.name);
  if (const Role role = role_by_attributes(file, variable); role != Role::kUnknown) {
    return role;
  }
  const Role role = role_by_name(name);
  const bool is_sure = role == Role::kLatitude || role == Role::kLongitude ||
                       is_among(name, {"time", "times", "valid_time", "date", "dates", "level",
                                       "levels", "lev", "plev"});
  return is_sure ? role : Role::kUnknown;
}

}  // namespace

AxisRoles::Axis AxisRoles::identify(const NetcdfFile& file, int dimension,
                                    const std::vector<const Variable*>& candidates) {
  const std::string name = file.dimension(dimension).name;
  const auto namesake = std::ranges::find(candidates, name, &Variable::name);
  Axis axis{.role = role_by_name(lower_case(name))};
  if (namesake != candidates.end()) {
    axis = {.role = role_of_namesake(file, **namesake), .coordinate = *namesake};
  }
  // One without units may only count the rows, and leave the values to an auxiliary coordinate.
  if (axis.role == Role::kUnknown || axis.coordinate == nullptr ||
      (axis.role != Role::kLevel && file.text(*axis.coordinate, "units").empty())) {
    for (const Variable* other : candidates) {
      const Role role = other->name == name ? Role::kUnknown : role_of_auxiliary(file, *other);
      if (role != Role::kUnknown && (axis.role == Role::kUnknown || axis.role == role)) {
        axis = {.role = role, .coordinate = other};
        break;
      }
    }
  }
  const bool has_numbers = axis.coordinate != nullptr && axis.coordinate->is_numeric();
  return axis.role >= Role::kLatitude && !has_numbers ? Axis() : axis;
}

AxisRoles::AxisRoles(const NetcdfFile& file) {
  std::map<int, std::vector<const Variable*>> candidates;
  for (const Variable& variable : file.variables()) {
    for (const int dimension : variable.dimensions) {
      candidates.try_emplace(dimension);
    }
    if ((variable.is_numeric() && variable.dimensions.size() == 1) ||
        variable.is_list_of_strings()) {
      candidates[variable.dimensions.front()].push_back(&variable);
    }
  }
  for (const auto& [dimension, variables] : candidates) {
    axes_[dimension] = identify(file, dimension, variables);
  }
  // Where the fields have a time axis, a nameless one is not another.
  int64_t longest_time = 0;
  for (const Variable& variable : file.variables()) {
    for (const size_t axis :
         is_field(variable) ? axes(variable, Role::kTime) : std::vector<size_t>()) {
      longest_time = std::max(longest_time, file.dimension(variable.dimensions[axis]).length);
    }
  }
  for (auto& [dimension, axis] : axes_) {
    if (axis.role != Role::kUnknown) {
      continue;
    }
    if (longest_time <= 1 && file.is_unlimited(dimension)) {
      axis.role = Role::kTime;
    } else if (longest_time > 0 || file.dimension(dimension).length == 1) {
      axis.role = Role::kLevel;
    }
  }
}

std::vector<size_t> AxisRoles::axes(const Variable& variable, Role role) const {
  std::vector<size_t> found;
  for (size_t axis = 0; axis < variable.dimensions.size(); ++axis) {
    if (axes_.at(variable.dimensions[axis]).role == role) {
      found.push_back(axis);
    }
  }
  return found;
}

bool AxisRoles::is_field(const Variable& variable) const {
  return variable.is_numeric() && axes(variable, Role::kLatitude).size() == 1 &&
         axes(variable, Role::kLongitude).size() == 1;
}

}  // namespace offgrid::io
