#include "attention/cache/kernels.h"
#include "attention/core/documents.h"
#include "attention/selected/kernels.h"
#include "core/kernel/cuda/for_each.cuh"

namespace offgrid::kernel {

template void run(const ForEach<attention::AppendToCache>&, const CudaContext&);
template void run(const ForEach<attention::CheckOffsets>&, const CudaContext&);
template void run(const ForEach<attention::ChooseBlocks<double>>&, const CudaContext&);
template void run(const ForEach<attention::ChooseBlocks<float>>&, const CudaContext&);
template void run(const ForEach<attention::DescribeBlocks>&, const CudaContext&);
template void run(const ForEach<attention::ListEntries>&, const CudaContext&);

}  // namespace offgrid::kernel
