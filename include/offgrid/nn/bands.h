// The sphere in bands of latitude, one for each member of a train::Domain. A field is that member's
// share of the rows, and coefficients are its share of the degrees. In a domain that is not split,
// these functions are those of offgrid::ops.
#pragma once

#include "offgrid/ops/harmonics.h"
#include "offgrid/train/domain.h"

namespace offgrid::nn {

/// Every member gets the whole integral.
at::Tensor quadrature_s2(const at::Tensor& x, const ops::SphereGrid& grid, bool normalize,
                         const train::Domain& domain);

/// Each member transforms its share of the planes, between two all-to-alls.
at::Tensor sht(const at::Tensor& x, const ops::HarmonicPlan& plan, const train::Domain& domain);
/// \copydoc sht
at::Tensor inverse_sht(const at::Tensor& x, const ops::HarmonicPlan& plan,
                       const train::Domain& domain);
/// \copydoc sht
at::Tensor vector_sht(const at::Tensor& x, const ops::HarmonicPlan& plan,
                      const train::Domain& domain);
/// \copydoc sht
at::Tensor inverse_vector_sht(const at::Tensor& x, const ops::HarmonicPlan& plan,
                              const train::Domain& domain);

/// For the library's own use: a local layer's plan, from a band with its halo to a band.
template <class Plan>
struct Band {
  Plan plan;
  // NOLINTNEXTLINE(readability-redundant-member-init): else g++ warns when it is left out
  train::Domain domain = {};
  train::Halo halo = {};
};

}  // namespace offgrid::nn
