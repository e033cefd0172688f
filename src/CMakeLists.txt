find_package(OpenMP REQUIRED COMPONENTS CXX)

# Kernels see pointers, sizes and a stream, and no libtorch, which keeps them quick to compile.
add_library(offgrid_kernels OBJECT
  segment/cpu/gather.cpp
  segment/cpu/indices.cpp
  segment/cpu/reduce.cpp
  scatter/cpu/deviation.cpp
  scatter/cpu/exponential.cpp
  scatter/cpu/product.cpp
  points/cpu/offsets.cpp
  points/cpu/sample.cpp
  points/cpu/search.cpp
  points/cpu/taps.cpp
  points/cpu/tree.cpp
  points/mlp/cpu/backward.cpp
  points/mlp/cpu/forward.cpp
  sphere/cpu/entry_list.cpp
  sphere/cpu/separable.cpp
  sphere/cpu/stencil.cpp
  attention/cpu/fused.cpp
  attention/cpu/layout.cpp
  attention/cpu/primitives.cpp
  attention/cpu/table.cpp
  attention/cpu/tile_sums.cpp)
offgrid_configure(offgrid_kernels)
target_include_directories(offgrid_kernels PRIVATE .)
# SIMD packs never cross a call that is not inlined, so their calling convention does not matter.
# The kernels vectorise by hand, and g++ 12's -O3 vectoriser crashes on them.
target_compile_options(offgrid_kernels PRIVATE
  $<$<COMPILE_LANGUAGE:CXX>:-Wno-psabi -fno-math-errno $<$<CONFIG:Release>:-O2>>)

add_library(offgrid SHARED
  core/checks.cpp
  core/faults.cpp
  core/launch.cpp
  core/parallel.cpp
  core/runtime.cpp
  segment/grouping.cpp
  segment/index_plan.cpp
  segment/indptr.cpp
  segment/primitives.cpp
  scatter/calls.cpp
  scatter/composed_gradients.cpp
  scatter/grouped_axis.cpp
  scatter/ops.cpp
  scatter/schemas.cpp
  scatter/statistics.cpp
  points/grouping.cpp
  points/layout.cpp
  points/sampling.cpp
  points/search.cpp
  points/taps.cpp
  points/mlp/composed.cpp
  points/mlp/dense_layer.cpp
  points/mlp/fused.cpp
  points/mlp/layers.cpp
  points/mlp/ops.cpp
  sphere/bases.cpp
  sphere/convolution.cpp
  sphere/entries.cpp
  sphere/grid.cpp
  sphere/layouts.cpp
  sphere/mix.cpp
  sphere/passes.cpp
  sphere/plan.cpp
  sphere/psi.cpp
  sphere/raw_contraction.cpp
  sphere/resample.cpp
  sphere/stage.cpp
  sphere/work.cpp
  attention/coarse.cpp
  attention/fused.cpp
  attention/layout.cpp
  attention/operands.cpp
  attention/ops.cpp
  attention/primitives.cpp)
add_library(offgrid::offgrid ALIAS offgrid)
offgrid_configure_host(offgrid)
target_include_directories(offgrid PUBLIC ${PROJECT_SOURCE_DIR}/include PRIVATE .)
target_compile_features(offgrid PUBLIC cxx_std_17)
target_link_libraries(offgrid PRIVATE offgrid_kernels)
target_link_options(offgrid PRIVATE ${OpenMP_CXX_FLAGS})
set_source_files_properties(core/parallel.cpp PROPERTIES
  COMPILE_FLAGS "${OpenMP_CXX_FLAGS}" SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(core/faults.cpp core/runtime.cpp core/cuda_faults.cpp PROPERTIES
  SKIP_PRECOMPILE_HEADERS ON)

if(OFFGRID_CUDA)
  target_sources(offgrid PRIVATE core/cuda_faults.cpp)
  target_sources(offgrid_kernels PRIVATE
    core/claim_word.cu
    segment/cuda/extreme.cu
    segment/cuda/gather.cu
    segment/cuda/indices.cu
    segment/cuda/reduce.cu
    segment/cuda/sum.cu
    segment/cuda/tiles.cu
    scatter/cuda/deviation.cu
    scatter/cuda/exponential.cu
    scatter/cuda/product.cu
    points/cuda/collect.cu
    points/cuda/offsets.cu
    points/cuda/sample.cu
    points/cuda/search.cu
    points/cuda/spread.cu
    points/cuda/tree.cu
    points/mlp/cuda/activate.cu
    points/mlp/cuda/backward.cu
    points/mlp/cuda/forward.cu
    points/mlp/cuda/pass.cu
    sphere/cuda/entry_list.cu
    sphere/cuda/mix.cu
    sphere/cuda/separable.cu
    sphere/cuda/toeplitz.cu
    sphere/cuda/transpose.cu
    attention/cuda/coarse_weights.cu
    attention/cuda/fused_float.cu
    attention/cuda/fused_half.cu
    attention/cuda/layout.cu
    attention/cuda/primitives.cu
    attention/cuda/select.cu
    attention/cuda/tile_sums.cu
    attention/cuda/token_by_token.cu)
endif()

add_library(offgrid_io SHARED
  io/files.cpp
  io/npy.cpp
  io/number_table.cpp
  io/off.cpp
  io/ply.cpp
  io/point_cloud.cpp
  io/safetensors.cpp
  io/text.cpp
  io/text_file.cpp
  io/tu_dataset.cpp)
add_library(offgrid::io ALIAS offgrid_io)
offgrid_configure_host(offgrid_io)
target_include_directories(offgrid_io PUBLIC ${PROJECT_SOURCE_DIR}/include PRIVATE .)
target_link_libraries(offgrid_io PRIVATE nlohmann_json::nlohmann_json)
if(TARGET offgrid_netcdf)
  target_sources(offgrid_io PRIVATE io/netcdf.cpp io/netcdf_file.cpp)
  target_link_libraries(offgrid_io PRIVATE offgrid_netcdf)
else()
  target_sources(offgrid_io PRIVATE io/netcdf_absent.cpp)
endif()
