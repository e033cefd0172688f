// The kernels of neighbour lists, for the device whose for_each was included before.
#pragma once

#include "graph/periodic/list_kernels.h"
#include "graph/periodic/vector_kernels.h"

namespace offgrid::kernel {

template void run(const ForEach<spatial::BinAtom>&, const DeviceContext&);
template void run(const ForEach<spatial::MakeLattice>&, const DeviceContext&);
template void run(const ForEach<spatial::SortAtom>&, const DeviceContext&);
template void run(const ForEach<graph::OffsetPairs>&, const DeviceContext&);
template void run(const ForEach<graph::CellVolume<double>>&, const DeviceContext&);
template void run(const ForEach<graph::CellVolume<float>>&, const DeviceContext&);
template void run(const ForEach<graph::EdgeLength<double>>&, const DeviceContext&);
template void run(const ForEach<graph::EdgeLength<float>>&, const DeviceContext&);
template void run(const ForEach<graph::EdgeVector<double>>&, const DeviceContext&);
template void run(const ForEach<graph::EdgeVector<float>>&, const DeviceContext&);

}  // namespace offgrid::kernel
