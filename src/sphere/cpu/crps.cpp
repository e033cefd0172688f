#include "core/kernel/cpu/for_each.h"
#include "sphere/crps_kernels.h"

namespace offgrid::kernel {

template void run(const ForEach<sphere::CellCrps<double>>&, const CpuContext&);
template void run(const ForEach<sphere::CellCrps<float>>&, const CpuContext&);

}  // namespace offgrid::kernel
