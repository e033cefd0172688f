// What each dimension of a file stands for, by the CF conventions and by the usual names.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "io/netcdf/file.h"

namespace offgrid::io {

// A level is any axis that becomes channels: a height, an ensemble's members and so on.
enum class Role : uint8_t { kUnknown, kTime, kLevel, kLatitude, kLongitude };

class AxisRoles {
 public:
  explicit AxisRoles(const NetcdfFile& file);

  // The variable that gives a dimension's values. A latitude or longitude always has one.
  [[nodiscard]] const NetcdfFile::Variable* coordinate(int dimension) const {
    return axes_.at(dimension).coordinate;
  }

  // Positions among the variable's dimensions.
  [[nodiscard]] std::vector<size_t> axes(const NetcdfFile::Variable& variable, Role role) const;

  // Numbers with one latitude and one longitude.
  [[nodiscard]] bool is_field(const NetcdfFile::Variable& variable) const;

 private:
  struct Axis {
    Role role = Role::kUnknown;
    const NetcdfFile::Variable* coordinate = nullptr;
  };

  static Axis identify(const NetcdfFile& file, int dimension,
                       const std::vector<const NetcdfFile::Variable*>& candidates);

  std::map<int, Axis> axes_;
};

}  // namespace offgrid::io
