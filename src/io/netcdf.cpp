// Finds a file's axes by the CF conventions, and brings its fields to our order.
#include "offgrid/io/netcdf.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "io/netcdf_file.h"
#include "io/text.h"

namespace offgrid::io {
namespace {

using at::Tensor;
using Variable = NetcdfFile::Variable;

// In the order of the result's axes.
enum class Role : uint8_t { kTime, kLevel, kLatitude, kLongitude };

// The variable that gives a dimension's values, or null.
const Variable* coordinate_of(const NetcdfFile& file, int dimension) {
  const auto found =
      std::ranges::find(file.variables(), file.dimension(dimension).name, &Variable::name);
  return found != file.variables().end() && found->dimensions == std::vector{dimension} ? &*found
                                                                                        : nullptr;
}

Role role_of(const NetcdfFile& file, int dimension) {
  const std::string name = lower_case(file.dimension(dimension).name);
  const Variable* coordinate = coordinate_of(file, dimension);
  const std::string units =
      coordinate != nullptr ? lower_case(file.text(*coordinate, "units")) : "";
  const auto points = [&](std::string_view word) {
    return units.starts_with("degree") && (units.ends_with(word) || units.ends_with(word.front()));
  };
  if (coordinate != nullptr && (points("north") || name == "lat" || name == "latitude")) {
    return Role::kLatitude;
  }
  if (coordinate != nullptr && (points("east") || name == "lon" || name == "longitude")) {
    return Role::kLongitude;
  }
  const bool is_time = units.find(" since ") != std::string::npos || name.ends_with("time") ||
                       file.is_unlimited(dimension);
  return is_time ? Role::kTime : Role::kLevel;
}

std::vector<int> dimensions_of(const NetcdfFile& file, const Variable& variable, Role role) {
  std::vector<int> found = variable.dimensions;
  std::erase_if(found, [&](int dimension) { return role_of(file, dimension) != role; });
  return found;
}

std::vector<Variable> choose_fields(const NetcdfFile& file, const std::vector<std::string>& names) {
  std::vector<Variable> fields = file.variables();
  std::erase_if(fields, [&](const Variable& variable) {
    return dimensions_of(file, variable, Role::kLatitude).size() != 1 ||
           dimensions_of(file, variable, Role::kLongitude).size() != 1;
  });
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

// An axis in our order, and the file's index for each of its values.
struct Axis {
  int dimension;
  Tensor values;
  Tensor order;
};

Axis read_axis(const NetcdfFile& file, const Variable& field, Role role) {
  const int dimension = dimensions_of(file, field, role).front();
  const Tensor values = file.read(*coordinate_of(file, dimension));
  TORCH_CHECK(values.numel() > 0 && values.isfinite().all().item<bool>(), file.name(), ": '",
              file.dimension(dimension).name, "' is empty or has missing values");
  return {.dimension = dimension, .values = values};
}

Axis latitudes_of(const NetcdfFile& file, const Variable& field) {
  Axis axis = read_axis(file, field, Role::kLatitude);
  std::tie(axis.values, axis.order) = axis.values.sort(0, /*descending=*/true);
  TORCH_CHECK(axis.values.abs().max().item<double>() <= 90.001 &&
                  axis.values.diff().lt(0).all().item<bool>(),
              file.name(), ": its latitudes must be distinct and within 90 degrees of the equator");
  return axis;
}

Axis longitudes_of(const NetcdfFile& file, const Variable& field) {
  Axis axis = read_axis(file, field, Role::kLongitude);
  // Room for coordinates that were rounded to float32, or to a few decimals.
  const double slack = 0.02 * 360 / static_cast<double>(axis.values.numel());
  // Files that were made for plotting repeat their first column at the end.
  if (std::abs((axis.values[-1] - axis.values[0]).abs().item<double>() - 360) < slack) {
    axis.values = axis.values.slice(0, 0, -1);
  }
  const Tensor wrapped = axis.values.remainder(360);
  std::tie(axis.values, axis.order) = (wrapped - 360 * wrapped.gt(360 - slack)).sort();
  const int64_t count = axis.values.numel();
  const Tensor even = axis.values[0] + at::arange(count, at::kDouble) * 360 / count;
  TORCH_CHECK((axis.values - even).abs().max().item<double>() < slack, file.name(), ": its ", count,
              " longitudes do not go round the globe in even steps; only global grids can be read");
  return axis;
}

// [steps, levels, nlat, nlon], where a variable without time has one step.
Tensor read_field(const NetcdfFile& file, const Variable& field, const Axis& latitudes,
                  const Axis& longitudes) {
  std::vector<int64_t> order;
  std::vector<int64_t> sizes;
  for (const Role role : {Role::kTime, Role::kLevel, Role::kLatitude, Role::kLongitude}) {
    sizes.push_back(1);
    for (int64_t axis = 0; axis < std::ssize(field.dimensions); ++axis) {
      if (const int dimension = field.dimensions[axis]; role_of(file, dimension) == role) {
        TORCH_CHECK(role < Role::kLatitude || dimension == latitudes.dimension ||
                        dimension == longitudes.dimension,
                    file.name(), ": '", field.name,
                    "' is on another grid than the first field; choose variables of one grid");
        order.push_back(axis);
        sizes.back() *= file.dimension(dimension).length;
      }
    }
  }
  const Tensor stored = file.read(field).to(at::kFloat);
  if (const Tensor is_missing = stored.isfinite().logical_not_(); is_missing.any().item<bool>()) {
    auto rest = is_missing.flatten().to(at::kByte).argmax().item<int64_t>();
    std::string place;
    for (int64_t axis = stored.dim() - 1; axis >= 0; --axis) {
      place.insert(0, c10::str(axis > 0 ? ", " : "", file.dimension(field.dimensions[axis]).name,
                               " ", rest % stored.size(axis)));
      rest /= stored.size(axis);
    }
    TORCH_CHECK(false, file.name(), ": '", field.name, "' has ", is_missing.sum().item<int64_t>(),
                " missing values; the first is at index ", place);
  }
  return stored.permute(order)
      .reshape(sizes)
      .index_select(2, latitudes.order)
      .index_select(3, longitudes.order);
}

}  // namespace

bool has_netcdf() { return true; }

GlobalFields read_netcdf(const std::filesystem::path& path,
                         const std::vector<std::string>& variables) {
  const NetcdfFile file(path);
  const std::vector<Variable> fields = choose_fields(file, variables);
  const Axis latitudes = latitudes_of(file, fields.front());
  const Axis longitudes = longitudes_of(file, fields.front());
  GlobalFields result{.latitudes = latitudes.values, .longitudes = longitudes.values};
  std::vector<Tensor> parts;
  std::vector<int> time_axes;
  int64_t steps = 1;
  for (const Variable& field : fields) {
    const Tensor& part = parts.emplace_back(read_field(file, field, latitudes, longitudes));
    if (const std::vector<int> own = dimensions_of(file, field, Role::kTime); !own.empty()) {
      TORCH_CHECK(
          time_axes.empty() || own == time_axes, file.name(), ": '", field.name,
          "' has another time axis than the fields before it; choose variables that share one");
      time_axes = own;
      steps = part.size(0);
    }
    for (int64_t level = 0; level < part.size(1); ++level) {
      result.names.push_back(part.size(1) == 1 ? field.name
                                               : c10::str(field.name, "[", level, "]"));
      result.units.push_back(file.text(field, "units"));
    }
  }
  for (Tensor& part : parts) {
    part = part.expand({steps, -1, -1, -1});
  }
  result.values = at::cat(parts, 1).contiguous();
  result.steps = at::arange(steps, at::kLong);
  return result;
}

}  // namespace offgrid::io
