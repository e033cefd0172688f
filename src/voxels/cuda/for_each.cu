#include "core/kernel/cuda/for_each.cuh"
#include "voxels/conv_kernels.h"
#include "voxels/curve_kernels.h"

namespace offgrid::kernel {

template void run(const ForEach<voxels::CheckDistinct>&, const CudaContext&);
template void run(const ForEach<voxels::CurveCodes>&, const CudaContext&);
template void run(const ForEach<voxels::FillGroups>&, const CudaContext&);
template void run(const ForEach<voxels::FillTable>&, const CudaContext&);
template void run(const ForEach<voxels::FindSources>&, const CudaContext&);
template void run(const ForEach<voxels::JoinCurves>&, const CudaContext&);
template void run(const ForEach<voxels::MaxPool<double>>&, const CudaContext&);
template void run(const ForEach<voxels::MaxPool<float>>&, const CudaContext&);
template void run(const ForEach<voxels::MaxPoolGradient<double>>&, const CudaContext&);
template void run(const ForEach<voxels::MaxPoolGradient<float>>&, const CudaContext&);
template void run(const ForEach<voxels::OutputKeys>&, const CudaContext&);
template void run(const ForEach<voxels::PointKeys>&, const CudaContext&);
template void run(const ForEach<voxels::SiteKeys>&, const CudaContext&);
template void run(const ForEach<voxels::SplitCurves>&, const CudaContext&);

}  // namespace offgrid::kernel
