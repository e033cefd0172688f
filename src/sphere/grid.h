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

}  // namespace offgrid::sphere
