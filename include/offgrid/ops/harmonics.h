// Spherical harmonic transforms, with torch-harmonics' conventions. Coefficients are complex
// [..., L, L], by degree l and then order m, and are 0 where m > l.
//
// The transforms compute in float32, or in float64 for such input, also under autocast, and return
// that precision. On CUDA, their products use TF32 if libtorch allows it. They are differentiable
// to any order.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "offgrid/ops/sphere.h"

namespace offgrid::sphere {
struct Harmonics;
}

namespace offgrid::ops {

/// How many harmonics a plan has, and how they are scaled.
struct HarmonicOptions {
  /// @{
  /// L is the smaller of the two, and at most 1800. By default lmax is the most for which the
  /// grid's rule is exact: nlat on "legendre-gauss", nlat - 1 on "lobatto", nlat / 2 on
  /// "driscoll-healy", and otherwise (nlat + 1) / 2. mmax is nlon / 2 + 1.
  std::optional<int64_t> lmax = std::nullopt;
  std::optional<int64_t> mmax = std::nullopt;
  /// @}
  /// The orthonormal coefficients are multiplied by 1 for "ortho", sqrt(4 pi) for "unnorm", and
  /// sqrt(4 pi / (2 l + 1)) for "schmidt".
  std::string norm = "ortho";
  bool csphase = true;  ///< the Condon-Shortley factor (-1)^m
};

/// Shared as a SphereGrid is. The first call on each device, in each precision, builds its tables.
class HarmonicPlan {
 public:
  /// For fields on `grid`. Its size and rule set the default L.
  explicit HarmonicPlan(const SphereGrid& grid, const HarmonicOptions& options = {});

  /// That of the fields.
  [[nodiscard]] const SphereGrid& grid() const;
  [[nodiscard]] int64_t degrees() const;  ///< L

  /// For the library's own use.
  [[nodiscard]] const sphere::Harmonics& harmonics() const { return *harmonics_; }

 private:
  std::shared_ptr<const sphere::Harmonics> harmonics_;
};

/// Real [..., nlat, nlon] to complex [..., L, L].
at::Tensor sht(const at::Tensor& x, const HarmonicPlan& plan);

/// The way back. It ignores the imaginary parts at m = 0.
at::Tensor inverse_sht(const at::Tensor& coefficients, const HarmonicPlan& plan);

/// @{
/// Southward and eastward components [..., 2, nlat, nlon] to spheroidal and toroidal coefficients
/// [..., 2, L, L], and back.
at::Tensor vector_sht(const at::Tensor& x, const HarmonicPlan& plan);
at::Tensor inverse_vector_sht(const at::Tensor& coefficients, const HarmonicPlan& plan);
/// @}

}  // namespace offgrid::ops
