// What ops::SphereGrid holds.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "offgrid/ops/sphere.h"

#include "sphere/kernels.h"
#include "sphere/tables.h"

namespace offgrid::sphere {

struct Grid {
  ops::Latitudes latitudes = "";
  Shape shape;
  std::vector<double> colatitudes;
  std::vector<double> weights;
  Tables tables;
};

// The theta_cutoff that was `given`, or else the widest gap between rows.
double cutoff_for(std::string_view op, const Grid& coarse, std::optional<double> given);

// `x` is floating point, and [..., rows, columns].
void check_field(std::string_view op, const at::Tensor& x, Shape shape);

// For a call by name: nlat and nlon of the field `x`, and then `out_shape`. Checks both.
std::vector<SymInt> field_and_target_shapes(std::string_view op, const at::Tensor& x,
                                            core::SizesRef out_shape);

// The poles at which a grid has no row.
struct MissingPoles {
  bool north;
  bool south;

  // Throws if there is no such kind.
  static MissingPoles of_kind(std::string_view kind);
  static MissingPoles of(const Grid& grid);

  [[nodiscard]] int64_t count() const { return (north ? 1 : 0) + (south ? 1 : 0); }
};

}  // namespace offgrid::sphere
