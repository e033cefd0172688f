// Global fields on a latitude-longitude grid, in NetCDF files that follow the CF conventions.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace offgrid::io {

/// NetCDF attributes whose values are text, by name.
using TextAttributes = std::map<std::string, std::string>;

/// Where a channel lies in a file, and how the file describes it.
struct ChannelOrigin {
  /// The channel's place on one axis of levels.
  struct Level {
    std::string axis;           ///< its name in the file, such as "plev"
    std::string label;          ///< such as "850"
    bool is_number = true;      ///< false if the axis has text for its values
    TextAttributes attributes;  ///< of the axis
  };

  /// Such as "t[850]".
  [[nodiscard]] std::string name() const {
    std::string labels;
    for (const Level& level : levels) {
      labels += (labels.empty() ? "[" : ",") + level.label;
    }
    return variable + labels + (labels.empty() ? "" : "]");
  }

  std::string variable;       ///< its name in the file, such as "t"
  TextAttributes attributes;  ///< its long_name and standard_name
  std::vector<Level> levels;  ///< one for each axis of levels, and none for a surface field
};

/// Fields over time, with the axes in one order and direction whatever the file's were.
struct GlobalFields {
  at::Tensor values;  ///< float32 [time, channel, nlat, nlon], unpacked, with NaN where missing
  /// For each channel. A variable with levels has one for each, named by the level's value and in
  /// rising order: "t[500]", "t[850]".
  std::vector<std::string> names;
  std::vector<std::string> units;  ///< empty where the file names none
  /// For each channel, where its level stands among its variable's in the file.
  std::vector<int64_t> stored_levels;
  at::Tensor latitudes;   ///< float64 degrees north, falling
  at::Tensor longitudes;  ///< float64 degrees east, rising from the first at or after 0
  /// float64 [time], strictly rising. Undefined if the file has no time coordinate.
  at::Tensor times;
  /// Such as "hours since 1900-01-01". Dates, and units of a fixed length, become hours.
  std::string time_units;
  /// int64 [time], rising from 0: each time's number on the file's regular clock, so that a gap
  /// shows as a jump. Monthly and yearly data count calendar months and years. Without a time
  /// coordinate, it counts 0, 1, 2 and so on.
  at::Tensor steps;
  std::string calendar;  ///< as the file names it, in lower case; empty for the usual one
  /// What to add to `times` for hours since 1970-01-01 00:00 UTC in that calendar, if they are
  /// dates.
  std::optional<double> epoch_hours;
  std::vector<ChannelOrigin> origins;  ///< for each channel
  std::string made_by;                 ///< the `source` attribute of the first file that was read
};

/// Whether this build has the optional netcdf-c. Without it, all below throws and says so.
bool has_netcdf();

/// Reads the named variables, or all that have latitude and longitude. Axes may be in any order and
/// direction, and longitudes may start anywhere. A variable without time is repeated for each step.
/// Throws `c10::Error`, naming the file and the cause, for longitudes that do not circle the globe,
/// an axis that could be time or levels, two time axes, a repeated time, or a truncated file.
GlobalFields read_netcdf(const std::filesystem::path& path,
                         const std::vector<std::string>& variables = {});

/// The fields of one or more files, read a few steps at a time. Files may divide the time and the
/// channels among them in any way and order, but each channel must have each time once. Cheap to
/// copy, and safe to share between threads. No file stays open.
class NetcdfSeries {
 public:
  /// Reads only coordinates. It throws as read_netcdf does, and for files that differ in their
  /// grid, calendar or units.
  explicit NetcdfSeries(const std::vector<std::filesystem::path>& paths,
                        const std::vector<std::string>& variables = {});

  /// All but the values.
  [[nodiscard]] const GlobalFields& header() const { return header_; }

  /// float32 [count, channel, nlat, nlon]. Throws if a file has changed since the constructor.
  [[nodiscard]] at::Tensor read(int64_t first, int64_t count) const;

 private:
  struct Part;

  GlobalFields header_;
  std::vector<std::shared_ptr<const Part>> parts_;
};

/// What write_netcdf takes besides the fields.
struct NetcdfWriteOptions {
  TextAttributes attributes;  ///< of the file
  /// When a forecast started, in the units of its times.
  std::optional<double> reference_time;
  /// Takes the place of `values`. It is called for each step in turn, for [channel, nlat, nlon].
  std::function<at::Tensor(int64_t step)> values_at;
};

/// Writes NetCDF-4, with float32 variables [time, levels.., latitude, longitude] as `origins` has
/// them, or else with one for each of `names`. It needs `times`, `latitudes` and `longitudes`. A
/// failure leaves an earlier file at `path` whole.
void write_netcdf(const std::filesystem::path& path, const GlobalFields& fields,
                  const NetcdfWriteOptions& options = {});

}  // namespace offgrid::io
