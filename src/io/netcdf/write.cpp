// Writes fields by the CF conventions, a step at a time.
#include <algorithm>
#include <cmath>
#include <limits>
#include <mutex>
#include <set>

#include <ATen/ATen.h>
#include <netcdf.h>

#include "offgrid/io/netcdf.h"

#include "io/files.h"
#include "io/netcdf/file.h"
#include "io/text.h"

namespace offgrid::io {
namespace {

using Level = ChannelOrigin::Level;

// Holds the library's lock only within a call, since the caller may read files between steps.
class NewFile {
 public:
  NewFile(const std::filesystem::path& path, std::string name) : name_(std::move(name)) {
    // The library would take some relative names for addresses on the network.
    call("", nc_create, std::filesystem::canonical(path).c_str(), NC_NETCDF4, &id_);
  }
  ~NewFile() {
    if (id_ >= 0) {
      const std::scoped_lock lock(netcdf_mutex());
      nc_close(id_);
    }
  }
  NewFile(const NewFile&) = delete;
  NewFile& operator=(const NewFile&) = delete;

  int add_dimension(const std::string& name, size_t length) {
    int dimension = 0;
    call(name, nc_def_dim, id_, name.c_str(), length, &dimension);
    return dimension;
  }

  void describe(int variable, const TextAttributes& attributes) {
    for (const auto& [name, text] : attributes) {
      if (!text.empty()) {
        call(name, nc_put_att_text, id_, variable, name.c_str(), text.size(), text.c_str());
      }
    }
  }

  int add_variable(const std::string& name, nc_type type, const std::vector<int>& dimensions,
                   const TextAttributes& attributes) {
    int variable = 0;
    call(name, nc_def_var, id_, name.c_str(), type, static_cast<int>(dimensions.size()),
         dimensions.data(), &variable);
    describe(variable, attributes);
    return variable;
  }

  // `values` has one dimension, or none.
  void add_coordinate(const std::string& name, nc_type type, const std::vector<int>& dimensions,
                      const TextAttributes& attributes, const at::Tensor& values) {
    const at::Tensor plain = values.to(at::kCPU, at::kDouble).contiguous();
    const size_t start = 0;
    const size_t count = plain.numel();
    call(name, nc_put_vara_double, id_, add_variable(name, type, dimensions, attributes), &start,
         &count, plain.const_data_ptr<double>());
  }

  // `subject` names the thing in the file that an error is about.
  template <class Function, class... Arguments>
  void call(const std::string& subject, Function function, Arguments... arguments) {
    const std::scoped_lock lock(netcdf_mutex());
    const int status = function(arguments...);
    TORCH_CHECK(status == NC_NOERR, name_, ": cannot be written: ",
                subject.empty() ? "" : "'" + subject + "': ", nc_strerror(status));
  }

  void close() { call("", nc_close, std::exchange(id_, -1)); }
  [[nodiscard]] int id() const { return id_; }

 private:
  std::string name_;
  int id_ = -1;
};

int add_time_axis(NewFile& file, const GlobalFields& fields, std::optional<double> start) {
  const bool are_dates = lower_case(fields.time_units).find(" since ") != std::string::npos;
  TextAttributes clock{{"units", fields.time_units}};
  if (are_dates) {
    clock["calendar"] = fields.calendar.empty() ? "standard" : fields.calendar;
  }
  TextAttributes attributes = clock;
  attributes.insert({{"standard_name", are_dates ? "time" : ""}, {"axis", "T"}});
  const int time = file.add_dimension("time", NC_UNLIMITED);
  file.add_coordinate("time", NC_DOUBLE, {time}, attributes, fields.times);
  if (start.has_value()) {
    clock["standard_name"] = "forecast_reference_time";
    file.add_coordinate("forecast_reference_time", NC_DOUBLE, {}, clock,
                        at::scalar_tensor(*start, at::kDouble));
    file.add_coordinate("forecast_period", NC_DOUBLE, {time},
                        {{"standard_name", "forecast_period"},
                         {"units", fields.time_units.substr(0, fields.time_units.find(' '))}},
                        fields.times - *start);
  }
  return time;
}

int add_grid_axis(NewFile& file, bool is_latitude, const at::Tensor& degrees) {
  const std::string name = is_latitude ? "latitude" : "longitude";
  const int dimension = file.add_dimension(name, degrees.numel());
  file.add_coordinate(name, NC_DOUBLE, {dimension},
                      {{"standard_name", name},
                       {"units", is_latitude ? "degrees_north" : "degrees_east"},
                       {"axis", is_latitude ? "Y" : "X"}},
                      degrees);
  return dimension;
}

struct WrittenAxis {
  int dimension;
  std::vector<std::string> labels;
};

// With the levels that any channel has on it, in rising order.
WrittenAxis add_level_axis(NewFile& file, const Level& like,
                           const std::vector<ChannelOrigin>& origins) {
  std::set<std::pair<double, std::string>> levels;
  for (const ChannelOrigin& origin : origins) {
    for (const Level& level : origin.levels) {
      if (level.axis == like.axis) {
        const std::optional<double> value = like.is_number ? parse_number(level.label) : 0;
        TORCH_CHECK(value.has_value() && std::isfinite(*value), "write_netcdf: the level '",
                    level.label, "' of '", origin.variable, "' is no number");
        levels.emplace(*value, level.label);
      }
    }
  }
  WrittenAxis axis{.dimension = file.add_dimension(like.axis, levels.size())};
  std::vector<double> values;
  std::vector<const char*> texts;
  bool are_whole = true;
  for (const auto& [value, label] : levels) {
    axis.labels.push_back(label);
    values.push_back(value);
    texts.push_back(label.c_str());
    are_whole &= value == std::floor(value) && std::abs(value) < 0x1p30;
  }
  if (like.is_number) {
    file.add_coordinate(like.axis, are_whole ? NC_INT : NC_DOUBLE, {axis.dimension},
                        like.attributes, at::tensor(values, at::kDouble));
  } else {
    file.call(like.axis, nc_put_var_string, file.id(),
              file.add_variable(like.axis, NC_STRING, {axis.dimension}, like.attributes),
              texts.data());
  }
  return axis;
}

// One channel's map.
struct Plane {
  int variable;
  NetcdfFile::Slab slab;  // in the first step
};

std::vector<Plane> add_fields(NewFile& file, const GlobalFields& fields,
                              const std::vector<ChannelOrigin>& origins,
                              std::optional<double> start) {
  const int time = add_time_axis(file, fields, start);
  const int latitude = add_grid_axis(file, /*is_latitude=*/true, fields.latitudes);
  const int longitude = add_grid_axis(file, /*is_latitude=*/false, fields.longitudes);
  std::map<std::string, WrittenAxis> axes;
  std::map<std::string, std::pair<int, std::vector<int>>> variables;
  std::set<std::string> names;
  std::vector<Plane> planes;
  for (const ChannelOrigin& origin : origins) {
    std::vector<int> dimensions{time};
    NetcdfFile::Slab slab{.start = {0}};
    for (const Level& level : origin.levels) {
      if (!axes.contains(level.axis)) {
        axes[level.axis] = add_level_axis(file, level, origins);
      }
      const WrittenAxis& axis = axes[level.axis];
      dimensions.push_back(axis.dimension);
      slab.start.push_back(std::ranges::find(axis.labels, level.label) - axis.labels.begin());
    }
    slab.count.assign(dimensions.size(), 1);
    slab.count.push_back(fields.latitudes.numel());
    slab.count.push_back(fields.longitudes.numel());
    slab.start.resize(slab.count.size());
    dimensions.insert(dimensions.end(), {latitude, longitude});
    if (!variables.contains(origin.variable)) {
      constexpr float kMissing = std::numeric_limits<float>::quiet_NaN();
      TextAttributes attributes = origin.attributes;
      attributes["units"] = fields.units.empty() ? "" : fields.units[planes.size()];
      attributes["coordinates"] =
          start.has_value() ? "forecast_reference_time forecast_period" : "";
      const int id = file.add_variable(origin.variable, NC_FLOAT, dimensions, attributes);
      file.call(origin.variable, nc_def_var_chunking, file.id(), id, NC_CHUNKED, slab.count.data());
      file.call(origin.variable, nc_def_var_fill, file.id(), id, NC_FILL, &kMissing);
      variables[origin.variable] = {id, dimensions};
    }
    const auto& [id, usual] = variables[origin.variable];
    TORCH_CHECK(dimensions == usual && names.insert(origin.name()).second,
                "write_netcdf: the channel '", origin.name(),
                "' comes twice, or has other axes than the rest of its variable");
    planes.push_back({.variable = id, .slab = slab});
  }
  return planes;
}

}  // namespace

void write_netcdf(const std::filesystem::path& path, const GlobalFields& fields,
                  const NetcdfWriteOptions& options) {
  std::vector<ChannelOrigin> origins = fields.origins;
  for (size_t i = 0; fields.origins.empty() && i < fields.names.size(); ++i) {
    origins.push_back({.variable = fields.names[i]});
  }
  for (const at::Tensor& axis : {fields.times, fields.latitudes, fields.longitudes}) {
    TORCH_CHECK(axis.defined() && axis.dim() == 1 && axis.numel() > 0,
                "write_netcdf: times, latitudes and longitudes must each be a list of numbers");
  }
  TORCH_CHECK(fields.units.empty() || fields.units.size() == origins.size(),
              "write_netcdf: there are ", fields.units.size(), " units for ", origins.size(),
              " channels");
  const int64_t steps = fields.times.numel();
  TORCH_CHECK(options.values_at || (fields.values.dim() == 4 && fields.values.size(0) == steps),
              "write_netcdf: values must be [", steps, ", channel, nlat, nlon], but have shape ",
              fields.values.sizes());
  const std::vector<int64_t> shape{std::ssize(origins), fields.latitudes.numel(),
                                   fields.longitudes.numel()};

  replace_path(path, [&](const std::filesystem::path& temporary) {
    NewFile file(temporary, path.string());
    file.describe(NC_GLOBAL, {{"Conventions", "CF-1.8"}});
    file.describe(NC_GLOBAL, options.attributes);
    std::vector<Plane> planes = add_fields(file, fields, origins, options.reference_time);
    for (int64_t step = 0; step < steps; ++step) {
      const at::Tensor given = options.values_at ? options.values_at(step) : fields.values[step];
      TORCH_CHECK(given.sizes() == shape, "write_netcdf: a step's values must have shape ",
                  at::IntArrayRef(shape), ", but have shape ", given.sizes());
      const at::Tensor values = given.detach().to(at::kCPU, at::kFloat).resolve_neg().contiguous();
      for (int64_t channel = 0; channel < std::ssize(planes); ++channel) {
        auto& [variable, slab] = planes[channel];
        slab.start[0] = step;
        file.call(origins[channel].variable, nc_put_vara_float, file.id(), variable,
                  slab.start.data(), slab.count.data(), values[channel].const_data_ptr<float>());
      }
    }
    file.close();
  });
}

}  // namespace offgrid::io
