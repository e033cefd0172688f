offgrid_family(attention
  HOST
    block_sparse/ops.cpp
    core/attend.cpp
    core/operands.cpp
    core/passes.cpp
    layout/layout.cpp
    mra/coarse.cpp
    mra/ops.cpp
    mra/primitives.cpp
  CPU
    core/cpu/backward.cpp
    core/cpu/forward.cpp
    core/cpu/statistics.cpp
    layout/cpu/bits.cpp
    mra/cpu/primitives.cpp
    mra/cpu/table.cpp
    mra/cpu/tile_sums.cpp
  CUDA
    core/cuda/dispatch.cpp
    core/cuda/dkv_sm80.cu
    core/cuda/dq_sm80.cu
    core/cuda/forward_sm80.cu
    core/cuda/simt.cu
    core/cuda/statistics.cu
    layout/cuda/bits.cu
    mra/cuda/coarse_weights.cu
    mra/cuda/primitives.cu
    mra/cuda/select.cu
    mra/cuda/select_small.cu
    mra/cuda/tile_sums.cu)

# wgmma exists only in sm_90a, which libtorch's "9.0" does not ask for.
if(offgrid_builds_hopper)
  set(hopper core/cuda/dkv_sm90.cu core/cuda/dq_sm90.cu core/cuda/forward_sm90.cu)
  target_sources(offgrid_attention_kernels PRIVATE ${hopper})
  # See tile_sizes.h. The option is on by default for the compilers whose code has been tested.
  string(REGEX MATCH "^13\\.0\\." is_tested "${CMAKE_CUDA_COMPILER_VERSION}")
  string(COMPARE NOTEQUAL "${is_tested}" "" is_tested)
  option(OFFGRID_WGMMA_REGISTERS "Let wgmma read wide heads from registers" ${is_tested})
  set_source_files_properties(${hopper} PROPERTIES
    COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a"
    COMPILE_DEFINITIONS $<$<BOOL:${OFFGRID_WGMMA_REGISTERS}>:OFFGRID_WGMMA_REGISTERS>)
  set_source_files_properties(core/cuda/dispatch.cpp PROPERTIES COMPILE_DEFINITIONS OFFGRID_HOPPER=1)
endif()
