offgrid_family(voxels
  HOST
    convolution.cpp
    kernel_map.cpp
    keys.cpp
    max_pool.cpp
    patches.cpp
    serialize.cpp
    sites.cpp
    table.cpp
    voxel_pool.cpp
    voxelize.cpp
  CPU cpu/convolution.cpp cpu/for_each.cpp cpu/sort.cpp
  CUDA cuda/convolution.cu cuda/for_each.cu cuda/sort.cu cuda/weight_gradient.cu)

# wgmma exists only in sm_90a, which libtorch's "9.0" does not ask for.
if(offgrid_builds_hopper)
  target_sources(offgrid_voxels_kernels PRIVATE cuda/convolution_sm90.cu)
  set_source_files_properties(cuda/convolution_sm90.cu cuda/weight_gradient.cu PROPERTIES
    COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a")
  set_source_files_properties(cuda/convolution.cu PROPERTIES COMPILE_DEFINITIONS OFFGRID_HOPPER=1)
endif()
