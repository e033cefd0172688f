// Where one file keeps its fields, and how their axes become ours.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "offgrid/io/netcdf.h"

#include "io/netcdf/time.h"
#include "io/netcdf/values.h"

namespace offgrid::io {

class FieldLayout {
 public:
  // With `may_lack`, variables that the file lacks are left out, and there may be no channels.
  FieldLayout(const std::filesystem::path& path, const std::vector<std::string>& variables,
              bool may_lack);

  // [count, channel, nlat, nlon].
  [[nodiscard]] at::Tensor read(int64_t first, int64_t count) const;

  std::string name;
  GlobalFields header;
  Times times;  // without values if the file has no time coordinate

 private:
  struct Field {
    NetcdfFile::Variable variable;
    std::vector<size_t> shape;
    std::optional<size_t> time_axis;
    Placement placement;  // but for the time axis
    int64_t first_channel;
    int64_t channels;
  };

  std::filesystem::file_time_type written_;
  std::vector<Field> fields_;
};

// Linux grants more memory than it has, and ends the process when that is written to.
void check_fits_memory(const std::string& file, double values);

}  // namespace offgrid::io
