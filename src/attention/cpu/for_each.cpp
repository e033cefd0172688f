#include "core/kernel/cpu/for_each.h"

#include "attention/cache/kernels.h"
#include "attention/core/documents.h"
#include "attention/selected/kernels.h"

namespace offgrid::kernel {

template void run(const ForEach<attention::AppendToCache>&, const CpuContext&);
template void run(const ForEach<attention::CheckOffsets>&, const CpuContext&);
template void run(const ForEach<attention::ChooseBlocks<double>>&, const CpuContext&);
template void run(const ForEach<attention::ChooseBlocks<float>>&, const CpuContext&);
template void run(const ForEach<attention::DescribeBlocks>&, const CpuContext&);
template void run(const ForEach<attention::ListEntries>&, const CpuContext&);

}  // namespace offgrid::kernel
