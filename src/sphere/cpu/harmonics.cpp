#include "core/kernel/cpu/for_each.h"
#include "sphere/harmonics/kernels.h"

namespace offgrid::kernel {

template void run(const ForEach<sphere::FoldRows<double>>&, const CpuContext&);
template void run(const ForEach<sphere::FoldRows<float>>&, const CpuContext&);
template void run(const ForEach<sphere::PackDegrees<double>>&, const CpuContext&);
template void run(const ForEach<sphere::PackDegrees<float>>&, const CpuContext&);

}  // namespace offgrid::kernel
