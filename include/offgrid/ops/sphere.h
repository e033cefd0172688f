// Grids on the sphere, and resampling and integration of fields on them. A field is
// [..., nlat, nlon]. Row 0 is the northernmost, and column a lies at longitude 2 pi a / nlon.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

namespace offgrid::sphere {
struct Grid;
struct Resampling;
}  // namespace offgrid::sphere

namespace offgrid::ops {

/// Where a grid's rows lie and what they weigh: a rule by its name, or the caller's own.
class Latitudes {
 public:
  /// @{
  /// "equiangular" (with both poles), "cell-centred" (with neither), "driscoll-healy" (without the
  /// south pole), "legendre-gauss", "lobatto" or "equiangular-trapezoidal" (even steps in the
  /// cosine).
  Latitudes(std::string kind) : kind_(std::move(kind)) {}  // NOLINT(google-explicit-constructor)
  Latitudes(std::string_view kind) : kind_(kind) {}        // NOLINT(google-explicit-constructor)
  Latitudes(const char* kind) : kind_(kind) {}             // NOLINT(google-explicit-constructor)
  /// @}

  /// `colatitudes` is [nlat], in radians, and rises strictly within [0, pi]. With "area", a row
  /// weighs the band between the midpoints to its neighbours. With "interpolatory", the weights
  /// integrate polynomials in the cosine exactly, below the degree nlat.
  explicit Latitudes(const at::Tensor& colatitudes, std::string_view weights = "area");
  /// The weights are used as they are, and must not be negative.
  Latitudes(const at::Tensor& colatitudes, const at::Tensor& weights);

  /// "own" for the caller's.
  [[nodiscard]] const std::string& kind() const { return kind_; }

 private:
  friend class SphereGrid;

  std::string kind_;
  std::vector<double> colatitudes_;
  std::vector<double> weights_;
};

/// The rows of a grid from `begin` up to `end`.
struct Rows {
  /// @{
  /// Row 0 is the northernmost, and `end` is not one of them.
  int64_t begin = 0;
  int64_t end = 0;
  /// @}

  /// 0 for an empty range.
  [[nodiscard]] int64_t size() const { return end - begin; }
};

/// Immutable, cheap to copy, safe to share between threads, and good for any device.
class SphereGrid {
 public:
  /// All kinds but "cell-centred" and "legendre-gauss" need nlat >= 2.
  SphereGrid(int64_t nlat, int64_t nlon, const Latitudes& latitudes = "equiangular");

  /// @{
  /// Whether the rows, the weights and nlon are the same, under whatever name.
  bool operator==(const SphereGrid& other) const;
  bool operator!=(const SphereGrid& other) const { return !(*this == other); }
  /// @}

  /// @{
  /// As the grid was made. `kind` is that of its latitudes.
  [[nodiscard]] const Latitudes& latitudes() const;
  [[nodiscard]] int64_t nlat() const;
  [[nodiscard]] int64_t nlon() const;
  [[nodiscard]] const std::string& kind() const;
  /// @}

  /// A new float64 [nlat] CPU tensor that rises within [0, pi].
  [[nodiscard]] at::Tensor colatitudes() const;
  /// Likewise, the quadrature weights. Those of a rule add up to 2.
  [[nodiscard]] at::Tensor weights() const;

  /// For the library's own use.
  [[nodiscard]] const sphere::Grid& grid() const { return *grid_; }

 private:
  std::shared_ptr<const sphere::Grid> grid_;
};

/// The integral over the sphere, or with `normalize` the mean: [..., nlat, nlon] -> [...].
at::Tensor quadrature_s2(const at::Tensor& x, const SphereGrid& grid, bool normalize = false);

/// The part of that which some rows give, for x [..., rows.size(), nlon], in float32 or wider.
at::Tensor quadrature_of_rows(const at::Tensor& x, const SphereGrid& grid, Rows rows,
                              bool normalize = false);

/// Where each cell of one grid lies among those of another. Shared as a SphereGrid is.
class ResamplePlan {
 public:
  /// For fields on `from`. Either grid may be the finer one, and their sizes need not divide.
  ResamplePlan(const SphereGrid& from, const SphereGrid& to);

  /// The rest is for the library's own use.
  [[nodiscard]] const std::shared_ptr<const sphere::Resampling>& resampling() const {
    return resampling_;
  }
  /// For each row of the result, the input's rows that it depends on.
  [[nodiscard]] std::vector<Rows> rows_read() const;
  /// The plan between these rows. `from` must hold all that `to` depends on.
  [[nodiscard]] ResamplePlan cropped(Rows from, Rows to) const;

 private:
  explicit ResamplePlan(std::shared_ptr<const sphere::Resampling> resampling)
      : resampling_(std::move(resampling)) {}

  std::shared_ptr<const sphere::Resampling> resampling_;
};

/// Interpolates linearly in colatitude and longitude, without anti-aliasing. A grid without a row
/// at a pole gets the mean of its nearest ring there. Equal grids return `x` itself.
///
/// `mode` is "bilinear", or "bilinear-spherical" for a field of angles in radians: each step then
/// goes the short way round, and the result is not wrapped.
at::Tensor resample_s2(const at::Tensor& x, const ResamplePlan& plan,
                       std::string_view mode = "bilinear");

}  // namespace offgrid::ops
