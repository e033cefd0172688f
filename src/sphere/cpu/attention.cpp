#include "core/kernel/cpu/for_each.h"
#include "sphere/attention/kernels.h"

namespace offgrid::kernel {

template void run(const ForEachPack<sphere::ArcAttention<double>>&, const CpuContext&);
template void run(const ForEachPack<sphere::ArcAttention<float>>&, const CpuContext&);
template void run(const ForEachPack<sphere::ArcAttentionGradient<double>>&, const CpuContext&);
template void run(const ForEachPack<sphere::ArcAttentionGradient<float>>&, const CpuContext&);

}  // namespace offgrid::kernel
