// What ops::ResamplePlan holds. The grids' rows and columns are independent, so linear
// interpolation is a list of taps for each axis, and its adjoint is the same with the lists
// transposed.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "sphere/grid.h"

namespace offgrid::sphere {

constexpr std::string_view kResampleOp = "resample_s2";

struct Resampling {
  // A place between two source indices.
  struct Between {
    int32_t low;
    int32_t high;
    double fraction;
  };

  bool is_identity = false;
  MissingPoles added_poles{};
  Shape source;  // with the poles
  Shape target;
  std::array<std::vector<Between>, 2> axes;
  Tables tables;
};

// From a field with poles to the target grid, or with `transposes` the adjoint.
at::Tensor interpolate(const Resampling& plan, const at::Tensor& x, bool transposes);

// For the target's rows and then its columns: int64 `low` and `high`, and float64 `fraction`.
const std::vector<at::Tensor>& neighbour_tables(const Resampling& plan, c10::Device device);

}  // namespace offgrid::sphere
