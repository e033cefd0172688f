// Vector arithmetic in float64, for atoms in a periodic cell.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/kernel/for_each.h"
#include "spatial/geometry.h"

namespace offgrid::spatial {

using Vec3 = Xyz<double>;

OFFGRID_KERNEL_FN double dot(const Vec3& a, const Vec3& b) {
  return a.x * b.x + a.y * b.y + a.z * b.z;
}
OFFGRID_KERNEL_FN Vec3 cross(const Vec3& a, const Vec3& b) {
  return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}
OFFGRID_KERNEL_FN Vec3 scaled(const Vec3& a, double factor) {
  return {a.x * factor, a.y * factor, a.z * factor};
}
OFFGRID_KERNEL_FN double length(const Vec3& a) { return std::sqrt(dot(a, a)); }
OFFGRID_KERNEL_FN Vec3 unit(const Vec3& a) { return scaled(a, 1 / length(a)); }

OFFGRID_KERNEL_FN double determinant(const Vec3 (&cell)[3]) {
  return dot(cell[0], cross(cell[1], cell[2]));
}

// Dependent vectors that were rounded to float32 keep about 1e-7 of the volume that their lengths
// would allow.
OFFGRID_KERNEL_FN bool has_volume(const Vec3 (&cell)[3]) {
  return std::abs(determinant(cell)) > 1e-6 * length(cell[0]) * length(cell[1]) * length(cell[2]);
}

// shift . cell. The explicit fma makes it the same in every kernel and on both devices.
OFFGRID_KERNEL_FN Vec3 translation(const Vec3 (&cell)[3], const int (&shift)[3]) {
  Vec3 sum{0, 0, 0};
  OFFGRID_UNROLL_ALL
  for (int axis = 0; axis < 3; ++axis) {
    if (const auto steps = static_cast<double>(shift[axis]); steps != 0) {
      sum = {std::fma(steps, cell[axis].x, sum.x), std::fma(steps, cell[axis].y, sum.y),
             std::fma(steps, cell[axis].z, sum.z)};
    }
  }
  return sum;
}

// Swapping the ends and negating the shift gives exactly its negative.
OFFGRID_KERNEL_FN Vec3 edge_vector(const Vec3& centre, const Vec3& neighbour, const Vec3& shifted) {
  return {(neighbour.x - centre.x) + shifted.x, (neighbour.y - centre.y) + shifted.y,
          (neighbour.z - centre.z) + shifted.z};
}

// float32 or float64 rows of three.
struct Vec3Array {
  const void* data;
  bool is_double;

  OFFGRID_KERNEL_FN Vec3 operator[](int64_t row) const {
    if (is_double) {
      return static_cast<const Vec3*>(data)[row];
    }
    const Xyz<float> narrow = static_cast<const Xyz<float>*>(data)[row];
    return {narrow.x, narrow.y, narrow.z};
  }
};

}  // namespace offgrid::spatial
