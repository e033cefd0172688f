#include "core/kernel/cpu/for_each.h"

#include "voxels/conv_kernels.h"
#include "voxels/curve_kernels.h"

namespace offgrid::kernel {

template void run(const ForEach<voxels::CheckDistinct>&, const CpuContext&);
template void run(const ForEach<voxels::CurveCodes>&, const CpuContext&);
template void run(const ForEach<voxels::FillGroups>&, const CpuContext&);
template void run(const ForEach<voxels::FillTable>&, const CpuContext&);
template void run(const ForEach<voxels::FindSources>&, const CpuContext&);
template void run(const ForEach<voxels::JoinCurves>&, const CpuContext&);
template void run(const ForEach<voxels::MaxPool<double>>&, const CpuContext&);
template void run(const ForEach<voxels::MaxPool<float>>&, const CpuContext&);
template void run(const ForEach<voxels::MaxPoolGradient<double>>&, const CpuContext&);
template void run(const ForEach<voxels::MaxPoolGradient<float>>&, const CpuContext&);
template void run(const ForEach<voxels::OutputKeys>&, const CpuContext&);
template void run(const ForEach<voxels::PointKeys>&, const CpuContext&);
template void run(const ForEach<voxels::SiteKeys>&, const CpuContext&);
template void run(const ForEach<voxels::SplitCurves>&, const CpuContext&);

}  // namespace offgrid::kernel
