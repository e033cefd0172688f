find_package(OpenMP REQUIRED COMPONENTS CXX)

# Kernels see pointers, sizes and a stream, and no libtorch, which keeps them quick to compile.
add_library(offgrid_kernels OBJECT
  segment/cpu/gather.cpp
  segment/cpu/indices.cpp
  segment/cpu/reduce.cpp
  scatter/cpu/deviation.cpp
  scatter/cpu/exponential.cpp
  scatter/cpu/product.cpp
  graph/cpu/edges.cpp
  graph/cpu/gather.cpp
  points/cpu/curve_order.cpp
  points/cpu/holes.cpp
  points/cpu/offsets.cpp
  points/cpu/sample.cpp
  points/cpu/search.cpp
  points/cpu/taps.cpp
  points/cpu/bvh.cpp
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

add_library(offgrid_ops OBJECT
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
  graph/adjacency.cpp
  graph/launches.cpp
  graph/ops.cpp
  graph/plan.cpp
  graph/primitives.cpp
  points/grouping.cpp
  points/holes.cpp
  points/layout.cpp
  points/sampling.cpp
  points/search.cpp
  points/taps.cpp
  points/mlp/composed.cpp
  points/mlp/dense_layers.cpp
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
offgrid_configure_host(offgrid_ops)
target_include_directories(offgrid_ops PRIVATE .)
set_source_files_properties(core/parallel.cpp PROPERTIES
  COMPILE_FLAGS "${OpenMP_CXX_FLAGS}" SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(core/faults.cpp core/runtime.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)

if(OFFGRID_CUDA)
  target_sources(offgrid_ops PRIVATE core/cuda_faults.cpp)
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
    graph/cuda/edges.cu
    graph/cuda/gather.cu
    graph/cuda/masked_sum.cu
    points/cuda/collect.cu
    points/cuda/curve_order.cu
    points/cuda/holes.cu
    points/cuda/offsets.cu
    points/cuda/sample.cu
    points/cuda/search.cu
    points/cuda/spread.cu
    points/cuda/bvh.cu
    points/mlp/cuda/activate.cu
    points/mlp/cuda/backward.cu
    points/mlp/cuda/forward.cu
    points/mlp/cuda/pass.cu
    sphere/cuda/entry_list.cu
    sphere/cuda/mix.cu
    sphere/cuda/outer.cu
    sphere/cuda/separable.cu
    sphere/cuda/toeplitz.cu
    sphere/cuda/transpose.cu
    attention/cuda/coarse_weights.cu
    attention/cuda/fused_float.cu
    attention/cuda/fused_half.cu
    attention/cuda/layout.cu
    attention/cuda/primitives.cu
    attention/cuda/select.cu
    attention/cuda/select_small.cu
    attention/cuda/tile_sums.cu
    attention/cuda/token_by_token.cu)
  # wgmma exists only in sm_90a, which libtorch's "9.0" does not ask for.
  if(CMAKE_CUDA_FLAGS MATCHES "code=sm_90")
    target_sources(offgrid_kernels PRIVATE attention/cuda/fused_hopper.cu)
    set_source_files_properties(attention/cuda/fused_hopper.cu PROPERTIES
      COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a")
    set_source_files_properties(attention/cuda/fused_half.cu PROPERTIES
      COMPILE_DEFINITIONS OFFGRID_HOPPER=1)
  endif()
endif()

# Ops register themselves as the library loads, so a program that calls them only by name refers to
# none of its symbols. Both forms keep the linker from dropping them.
set(objects
  $<TARGET_OBJECTS:offgrid_kernels> $<TARGET_OBJECTS:offgrid_ops> $<TARGET_OBJECTS:offgrid_modules>)
offgrid_public_library(offgrid offgrid ${objects})
target_link_options(offgrid PRIVATE ${OpenMP_CXX_FLAGS})
target_link_libraries(offgrid INTERFACE
  "-Wl,--push-state,--no-as-needed,$<TARGET_FILE:offgrid::offgrid>,--pop-state")

add_library(offgrid_archive STATIC ${objects})
add_library(offgrid::archive ALIAS offgrid_archive)
set_target_properties(offgrid_archive PROPERTIES
  EXPORT_NAME archive OUTPUT_NAME offgrid ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
  LINKER_LANGUAGE CXX EXCLUDE_FROM_ALL $<NOT:$<BOOL:${OFFGRID_INSTALL}>>)
target_link_libraries(offgrid_archive PUBLIC offgrid::libtorch $<$<BOOL:${OFFGRID_CUDA}>:CUDA::cudart>)
add_library(offgrid_static INTERFACE)
add_library(offgrid::static ALIAS offgrid_static)
set_target_properties(offgrid_static PROPERTIES EXPORT_NAME static)
target_include_directories(offgrid_static INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(offgrid_static INTERFACE cxx_std_17)
target_link_libraries(offgrid_static INTERFACE
  $<LINK_LIBRARY:WHOLE_ARCHIVE,offgrid::archive> ${OpenMP_CXX_FLAGS})

add_subdirectory(io)
add_subdirectory(train)
