// psi as a list of entries, and its conversions from and to the index arrays of ops::Psi.
#pragma once

#include <string_view>
#include <vector>

#include "offgrid/ops/disco.h"

#include "sphere/kernels.h"

namespace offgrid::sphere {

// Sorted by kernel, coarse row, fine row and longitude.
struct Entries {
  Geometry geometry;
  std::vector<Entry> places;
  std::vector<double> values;
};

// Positive sizes, a whole stride, and few enough cells for 32-bit indices.
void check_geometry(std::string_view op, const Geometry& geometry);

struct Decoded {
  at::Tensor places;        // the bytes of Entry
  at::Tensor target_rings;  // int32
};

// Checks psi, and decodes it on its own device. On CUDA, a bad index is reported later.
Decoded decode(std::string_view op, const ops::Psi& psi, const Geometry& geometry, bool transposes);

Entries entries_of(std::string_view op, const ops::Psi& psi, const Geometry& geometry);
ops::Psi psi_of(const Entries& entries);

// What ops::disco_psi returns.
Entries sample_basis(const ops::SphereGrid& grid_in, const ops::SphereGrid& grid_out,
                     const ops::FilterBasis& basis, const ops::PsiOptions& options);

}  // namespace offgrid::sphere
