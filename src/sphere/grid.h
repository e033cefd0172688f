// What ops::SphereGrid holds.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "sphere/kernels.h"
#include "sphere/tables.h"

namespace offgrid::sphere {

struct Grid {
  std::string kind;
  Shape shape;
  std::vector<double> colatitudes;
  std::vector<double> weights;
  Tables tables;
};

// `x` is floating point, and [..., rows, columns].
void check_field(std::string_view op, const at::Tensor& x, Shape shape);

// For a call by name: nlat and nlon of the field `x`, and then `out_shape`. Checks both.
std::vector<SymInt> field_and_target_shapes(std::string_view op, const at::Tensor& x,
                                            core::SizesRef out_shape);

// Whether the first and last rows of such a grid are the poles. Throws if there is no such kind.
bool has_poles(std::string_view kind);

}  // namespace offgrid::sphere
