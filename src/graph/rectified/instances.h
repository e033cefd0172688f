// The kernels of edge messages, for the device whose for_each was included before.
#pragma once

#include "graph/add_ends.h"
#include "graph/rectified/kernels.h"

namespace offgrid::kernel {

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types.
#define OFFGRID_FOR_ELEMENT(T)                                                                    \
  template void run(const ForEachPack<graph::AddEnds<T>>&, const DeviceContext&);                 \
  template void run(const ForEachPack<graph::AdditiveScores<T>>&, const DeviceContext&);          \
  template void run(const ForEachPack<graph::RectifiedEdgeGradient<T>>&, const DeviceContext&);   \
  template void run(const ForEachPack<graph::RowSums<graph::ReluSum<T>>>&, const DeviceContext&); \
  template void run(const ForEachPack<graph::RowSums<graph::RectifiedNodeGradient<T>>>&,          \
                    const DeviceContext&);                                                        \
  template void run(const ForEachPack<graph::FeatureGradient<graph::RectifiedCotangent<T>>>&,     \
                    const DeviceContext&);                                                        \
  template void run(const ForEachPack<graph::WeightGradient<graph::RectifiedCotangent<T>>>&,      \
                    const DeviceContext&);

OFFGRID_FOR_ELEMENT(Half)
OFFGRID_FOR_ELEMENT(BFloat16)
OFFGRID_FOR_ELEMENT(float)
OFFGRID_FOR_ELEMENT(double)
#undef OFFGRID_FOR_ELEMENT
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace offgrid::kernel
