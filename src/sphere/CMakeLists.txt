offgrid_family(sphere
  HOST
    attention/attention.cpp
    attention/neighborhoods.cpp
    attention/tiles.cpp
    bases.cpp
    channel_gemm.cpp
    convolution.cpp
    crps.cpp
    disco_schemas.cpp
    entries.cpp
    grid.cpp
    harmonics/legendre.cpp
    harmonics/libtorch_fft.cpp
    harmonics/ring_fft.cpp
    harmonics/spectral_conv.cpp
    harmonics/tables.cpp
    harmonics/transform.cpp
    harmonics/triangles.cpp
    latitudes.cpp
    layouts.cpp
    passes.cpp
    plan.cpp
    psi.cpp
    quadrature.cpp
    raw_contraction.cpp
    resample.cpp
    resampling.cpp
    stage.cpp
    work.cpp
  CPU
    cpu/attention.cpp
    cpu/crps.cpp
    cpu/entry_list.cpp
    cpu/harmonics.cpp
    cpu/separable.cpp
    cpu/stencil.cpp
  CUDA
    cuda/attention.cu
    cuda/channel_gemm.cu
    cuda/copy_rings.cu
    cuda/crps.cu
    cuda/entry_list.cu
    cuda/fold_spectra.cu
    cuda/harmonics.cu
    cuda/ragged_gemm/sm80.cu
    cuda/ring_fft.cu
    cuda/separable.cu
    cuda/tile_attention/bf16.cu
    cuda/tile_attention/fp16.cu
    cuda/tile_attention/fp32.cu
    cuda/toeplitz.cu
    cuda/transpose.cu
    cuda/triangle.cu
    cuda/weight_gradient.cu)

# wgmma exists only in sm_90a, which libtorch's "9.0" does not ask for.
if(offgrid_builds_hopper)
  set(hopper_sources cuda/ragged_gemm/sm90.cu cuda/toeplitz_sm90.cu cuda/wide_gemm_sm90.cu)
  target_sources(offgrid_sphere_kernels PRIVATE ${hopper_sources})
  set_source_files_properties(${hopper_sources} PROPERTIES
    COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a")
  set_source_files_properties(cuda/channel_gemm.cu cuda/ragged_gemm/sm80.cu cuda/toeplitz.cu
    cuda/weight_gradient.cu
    PROPERTIES COMPILE_DEFINITIONS OFFGRID_HOPPER=1)
endif()
