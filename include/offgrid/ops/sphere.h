// Grids on the sphere, and resampling and integration of fields on them. A field is
// [..., nlat, nlon]. Row 0 is the northernmost, and column a lies at longitude 2 pi a / nlon.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include <ATen/core/Tensor.h>

namespace offgrid::sphere {
struct Grid;
struct Resampling;
}  // namespace offgrid::sphere

namespace offgrid::ops {

/// Immutable, cheap to copy, safe to share between threads, and good for any device.
class SphereGrid {
 public:
  /// `kind` is "equiangular" (with both poles), "legendre-gauss", "lobatto" or
  /// "equiangular-trapezoidal" (even steps in the cosine). All but the second need nlat >= 2.
  SphereGrid(int64_t nlat, int64_t nlon, std::string_view kind = "equiangular");

  [[nodiscard]] int64_t nlat() const;
  [[nodiscard]] int64_t nlon() const;
  [[nodiscard]] const std::string& kind() const;

  /// A new float64 [nlat] CPU tensor that rises within [0, pi].
  [[nodiscard]] at::Tensor colatitudes() const;
  /// Likewise, the quadrature weights. They add up to 2.
  [[nodiscard]] at::Tensor weights() const;

  /// For the library's own use.
  [[nodiscard]] const sphere::Grid& grid() const { return *grid_; }

 private:
  std::shared_ptr<const sphere::Grid> grid_;
};

/// The integral over the sphere, or with `normalize` the mean: [..., nlat, nlon] -> [...].
at::Tensor quadrature_s2(const at::Tensor& x, const SphereGrid& grid, bool normalize = false);

/// Where each cell of one grid lies among those of another. Shared as a SphereGrid is.
class ResamplePlan {
 public:
  ResamplePlan(const SphereGrid& from, const SphereGrid& to);

  /// For the library's own use.
  [[nodiscard]] const std::shared_ptr<const sphere::Resampling>& resampling() const {
    return resampling_;
  }

 private:
  std::shared_ptr<const sphere::Resampling> resampling_;
};

/// Interpolates linearly in colatitude and longitude, without anti-aliasing. A grid without pole
/// rows gets the mean of its outermost rings there. Equal grids return `x` itself.
///
/// `mode` is "bilinear", or "bilinear-spherical" for a field of angles in radians: each step then
/// goes the short way round, and the result is not wrapped.
at::Tensor resample_s2(const at::Tensor& x, const ResamplePlan& plan,
                       std::string_view mode = "bilinear");

}  // namespace offgrid::ops
