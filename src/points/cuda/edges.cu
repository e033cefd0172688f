#include "core/kernel/cuda/for_each.cuh"
#include "points/edges/kernels.h"

namespace offgrid::kernel {

template void run(const ForEach<points::CountSlotEdges>&, const CudaContext&);
template void run(const ForEach<points::WriteSlotEdges>&, const CudaContext&);
template void run(const ForEachPack<points::ScanSet<double>>&, const CudaContext&);
template void run(const ForEachPack<points::ScanSet<float>>&, const CudaContext&);

}  // namespace offgrid::kernel
