#include "core/kernel/cuda/for_each.cuh"
#include "sphere/crps_kernels.h"

namespace offgrid::kernel {

template void run(const ForEach<sphere::CellCrps<double>>&, const CudaContext&);
template void run(const ForEach<sphere::CellCrps<float>>&, const CudaContext&);

}  // namespace offgrid::kernel
