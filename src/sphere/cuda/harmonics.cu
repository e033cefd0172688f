#include "core/kernel/cuda/for_each.cuh"
#include "sphere/harmonics/kernels.h"

namespace offgrid::kernel {

template void run(const ForEach<sphere::FoldRows<double>>&, const CudaContext&);
template void run(const ForEach<sphere::FoldRows<float>>&, const CudaContext&);
template void run(const ForEach<sphere::PackDegrees<double>>&, const CudaContext&);
template void run(const ForEach<sphere::PackDegrees<float>>&, const CudaContext&);

}  // namespace offgrid::kernel
