#include "core/kernel/cpu/for_each.h"
#include "points/edges/kernels.h"

namespace offgrid::kernel {

template void run(const ForEach<points::CountSlotEdges>&, const CpuContext&);
template void run(const ForEach<points::WriteSlotEdges>&, const CpuContext&);
template void run(const ForEachPack<points::ScanSet<double>>&, const CpuContext&);
template void run(const ForEachPack<points::ScanSet<float>>&, const CpuContext&);

}  // namespace offgrid::kernel
