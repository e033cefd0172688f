#include "core/kernel/cuda/for_each.cuh"
#include "sphere/attention/kernels.h"

namespace offgrid::kernel {

template void run(const ForEachPack<sphere::ArcAttention<double>>&, const CudaContext&);
template void run(const ForEachPack<sphere::ArcAttention<float>>&, const CudaContext&);
template void run(const ForEachPack<sphere::ArcAttentionGradient<double>>&, const CudaContext&);
template void run(const ForEachPack<sphere::ArcAttentionGradient<float>>&, const CudaContext&);

}  // namespace offgrid::kernel
