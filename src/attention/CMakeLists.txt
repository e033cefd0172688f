offgrid_family(attention
  HOST
    core/attend.cpp
    core/operands.cpp
    core/passes.cpp
    core/pattern.cpp
    core/sorted_entries.cpp
    exact/ops.cpp
    exact/options.cpp
    layout/layout.cpp
    cache/ops.cpp
    mra/coarse.cpp
    mra/ops.cpp
    mra/primitives.cpp
    neighborhood/ops.cpp
    selected/blocks.cpp
    selected/gates.cpp
    selected/lists.cpp
    selected/ops.cpp
  CPU
    core/cpu/backward.cpp
    core/cpu/forward.cpp
    core/cpu/merge.cpp
    core/cpu/statistics.cpp
    core/cpu/steps.cpp
    core/patterns/tiling.cpp
    cpu/for_each.cpp
    layout/cpu/bits.cpp
    mra/cpu/primitives.cpp
    mra/cpu/table.cpp
    mra/cpu/tile_sums.cpp
  CUDA
    core/cuda/block/dkv_sm80.cu
    core/cuda/block/dq_sm80.cu
    core/cuda/block/forward_sm80.cu
    core/cuda/decode.cu
    core/cuda/dispatch.cpp
    core/cuda/merge.cu
    core/cuda/simt.cu
    core/cuda/specialized/dkv_sm80.cu
    core/cuda/specialized/dq_sm80.cu
    core/cuda/specialized/forward_sm80.cu
    core/cuda/splits.cu
    core/cuda/statistics.cu
    cuda/for_each.cu
    layout/cuda/bits.cu
    mra/cuda/coarse_attention.cu
    mra/cuda/coarse_weights.cu
    mra/cuda/primitives.cu
    mra/cuda/select.cu
    mra/cuda/select_small.cu
    mra/cuda/tile_sums.cu
    selected/cuda/choose.cu
    selected/cuda/gates.cu)

# wgmma exists only in sm_90a, which libtorch's "9.0" does not ask for.
if(offgrid_builds_hopper)
  set(hopper
    core/cuda/block/dkv_sm90.cu
    core/cuda/block/dq_sm90.cu
    core/cuda/block/forward_sm90.cu
    core/cuda/specialized/dkv_bf16_sm90.cu
    core/cuda/specialized/dkv_fp16_sm90.cu
    core/cuda/specialized/dq_bf16_sm90.cu
    core/cuda/specialized/dq_fp16_sm90.cu
    core/cuda/specialized/forward_bf16_sm90.cu
    core/cuda/specialized/forward_fp16_sm90.cu)
  target_sources(offgrid_attention_kernels PRIVATE ${hopper})
  # See block/tile_sizes.h. The option is on by default for the compilers whose code has been tested.
  string(REGEX MATCH "^13\\.0\\." is_tested "${CMAKE_CUDA_COMPILER_VERSION}")
  string(COMPARE NOTEQUAL "${is_tested}" "" is_tested)
  option(OFFGRID_WGMMA_REGISTERS "Let wgmma read wide heads from registers" ${is_tested})
  set_source_files_properties(${hopper} PROPERTIES
    COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a"
    COMPILE_DEFINITIONS $<$<BOOL:${OFFGRID_WGMMA_REGISTERS}>:OFFGRID_WGMMA_REGISTERS>)
  set_source_files_properties(core/cuda/dispatch.cpp PROPERTIES COMPILE_DEFINITIONS OFFGRID_HOPPER=1)
endif()
