// The filter kernels, for the device whose for_each was included before.
#pragma once

#include "graph/filter/kernels.h"
#include "graph/filter/radial_basis.h"

namespace offgrid::kernel {

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types.
#define OFFGRID_FOR_COUPLING(Coupling, A)                                                       \
  template void run(const ForEachPack<graph::RowSums<graph::FilterSum<Coupling, A, false>>>&,   \
                    const DeviceContext&);                                                      \
  template void run(const ForEachPack<graph::RowSums<graph::FilterSum<Coupling, A, true>>>&,    \
                    const DeviceContext&);                                                      \
  template void run(const ForEachPack<graph::FeatureGradient<graph::FilterForm<Coupling, A>>>&, \
                    const DeviceContext&);                                                      \
  template void run(const ForEachPack<graph::WeightGradient<graph::FilterForm<Coupling, A>>>&,  \
                    const DeviceContext&);

OFFGRID_FOR_COUPLING(graph::ScalarCoupling, float)
OFFGRID_FOR_COUPLING(graph::ScalarCoupling, double)
OFFGRID_FOR_COUPLING(graph::EquivariantCoupling, float)
OFFGRID_FOR_COUPLING(graph::EquivariantCoupling, double)
#undef OFFGRID_FOR_COUPLING
// NOLINTEND(bugprone-macro-parentheses)

template void run(const ForEachPack<graph::DirectionGradient<float>>&, const DeviceContext&);
template void run(const ForEachPack<graph::DirectionGradient<double>>&, const DeviceContext&);
template void run(const ForEach<graph::RadialBasis<float>>&, const DeviceContext&);
template void run(const ForEach<graph::RadialBasis<double>>&, const DeviceContext&);

}  // namespace offgrid::kernel
