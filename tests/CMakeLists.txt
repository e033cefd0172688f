offgrid_example(offgrid_tests
  op_table_test.cpp
  reference_test.cpp
  attention/fused_test.cpp
  attention/plain.cpp
  attention/reference_ops.cpp
  attention/rows.cpp
  attention/semantics_test.cpp
  core/faults_test.cpp
  core/kernel_choice_test.cpp
  core/layering_test.cpp
  decoder/attention_rows.cpp
  decoder/kernels_test.cpp
  decoder/model_test.cpp
  decoder/plain.cpp
  decoder/reference_ops.cpp
  decoder/semantics_test.cpp
  decoder/transformer_rows.cpp
  dropin/torch_cluster_test.cpp
  dropin/torch_scatter_test.cpp
  examples/docs_test.cpp
  examples/forecast_test.cpp
  examples/loop_test.cpp
  examples/released_test.cpp
  examples/run_folder_test.cpp
  examples/split_trainers_test.cpp
  examples/train_graph_test.cpp
  examples/train_molecules_test.cpp
  examples/train_points_test.cpp
  examples/train_scenes_test.cpp
  examples/train_sphere_test.cpp
  examples/train_text_test.cpp
  geometry/kernels_test.cpp
  geometry/lists_test.cpp
  geometry/messages_test.cpp
  geometry/plain.cpp
  geometry/potentials_test.cpp
  geometry/reference_ops.cpp
  geometry/rows.cpp
  graph/gather_test.cpp
  graph/plain.cpp
  graph/rows.cpp
  io/extxyz_test.cpp
  io/netcdf_test.cpp
  io/node_dataset_test.cpp
  io/npy_test.cpp
  io/pcd_las_test.cpp
  io/point_cloud_test.cpp
  io/safetensors_test.cpp
  io/tu_dataset_test.cpp
  modules/graph_test.cpp
  modules/holes_test.cpp
  modules/modules_test.cpp
  modules/points_test.cpp
  norm/layer_norm_test.cpp
  norm/rows.cpp
  points/mlp_test.cpp
  points/plain.cpp
  points/reference_ops.cpp
  points/rows.cpp
  points/search_test.cpp
  points/semantics_test.cpp
  points/neighbours_test.cpp
  scatter/plain.cpp
  scatter/reference_ops.cpp
  scatter/rows.cpp
  scatter/semantics_test.cpp
  segment/by_index_test.cpp
  segment/cpu_lanes_test.cpp
  segment/engine_test.cpp
  segment/index_plan_test.cpp
  segment/rows.cpp
  sphere/layer_test.cpp
  sphere/plain.cpp
  sphere/reference_ops.cpp
  sphere/rows.cpp
  sphere/semantics_test.cpp
  split/sequence_test.cpp
  split/sphere_test.cpp
  split/traffic_test.cpp
  statistics/networks.cpp
  statistics/shared_test.cpp
  statistics/trainers_test.cpp
  stress/large_test.cpp
  stress/memory_test.cpp
  stress/problems.cpp
  stress/random_test.cpp
  support/gradcheck.cpp
  support/gradcheck_test.cpp
  support/kernels_run.cpp
  support/process.cpp
  support/reference_case.cpp
  support/testing.cpp
  train/checkpoint_test.cpp
  train/collectives_test.cpp
  train/data_parallel_test.cpp
  train/recipes_test.cpp
  train/recompute_test.cpp
  train/sharded_test.cpp
  train/step_test.cpp
  train/weights_test.cpp
  voxels/kernels_test.cpp
  voxels/plain.cpp
  voxels/reference_ops.cpp
  voxels/rows.cpp
  voxels/semantics_test.cpp
  weather/kernels_test.cpp
  weather/reference_ops.cpp
  weather/rows.cpp
  weather/semantics_test.cpp)
set_target_properties(offgrid_tests PROPERTIES OFFGRID_UNIT_PER_FOLDER ON)

include(docs/ExtractExamples.cmake)
file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md
  ${PROJECT_SOURCE_DIR}/docs/tutorial/*.md ${CMAKE_CURRENT_SOURCE_DIR}/docs/released_*.md)
offgrid_add_doc_examples(offgrid_tests ${pages})

target_include_directories(offgrid_tests PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(offgrid_tests PRIVATE
  offgrid_graph_parts offgrid::dropin GTest::gtest GTest::gtest_main)
target_compile_definitions(offgrid_tests PRIVATE OFFGRID_GLOO=$<BOOL:${GLOO_INCLUDE_DIR}>
  OFFGRID_LZF=$<TARGET_EXISTS:offgrid_lzf>
  OFFGRID_SOURCE_DIR="${PROJECT_SOURCE_DIR}" OFFGRID_PROGRAM_DIR="$<TARGET_FILE_DIR:train_graph>")
# For this file alone, so that other architectures leave the rest of the tests built.
set_source_files_properties(support/kernels_run.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_DEFINITIONS OFFGRID_HOPPER=$<BOOL:${offgrid_builds_hopper}>)
add_dependencies(offgrid_tests train_graph train_molecules train_points train_sphere train_text)

set(OFFGRID_TEST_SHARDS 1 CACHE STRING "Processes among which ctest divides the C++ tests")
math(EXPR last_shard "${OFFGRID_TEST_SHARDS} - 1")
foreach(shard RANGE ${last_shard})
  add_test(NAME offgrid_tests_${shard} COMMAND offgrid_tests --gtest_brief=1)
  set_tests_properties(offgrid_tests_${shard} PROPERTIES
    ENVIRONMENT "GTEST_TOTAL_SHARDS=${OFFGRID_TEST_SHARDS};GTEST_SHARD_INDEX=${shard}")
endforeach()
# Where there is AVX-512, the runs above leave AVX2's sums of wide rows out.
add_test(NAME without_avx512 COMMAND offgrid_tests --gtest_brief=1
  --gtest_filter=CpuLanes.*:KernelChoice.*)
set_tests_properties(without_avx512 PROPERTIES ENVIRONMENT ATEN_CPU_CAPABILITY=default)
add_test(NAME cuda_obstacles COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/check_cuda_obstacles.sh)
if(OFFGRID_CUDA)
  add_test(NAME before_hopper
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/check_before_hopper.sh ${CMAKE_CUDA_COMPILER})
endif()
if(OFFGRID_PYTHON_TESTS)
  add_test(NAME python COMMAND python3 -m pytest -q WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  # The cost makes the longest test start first, so that no core waits for it at the end.
  set_tests_properties(python PROPERTIES COST 1000 ENVIRONMENT_MODIFICATION
    "OFFGRID_BUILD=set:${PROJECT_BINARY_DIR};PYTHONPATH=path_list_prepend:${TORCH_INCLUDE_DIR}/../..")
endif()
if(OFFGRID_INSTALL AND OFFGRID_EXAMPLES AND PROJECT_IS_TOP_LEVEL)
  add_test(NAME package COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/check_archive.sh
    ${PROJECT_BINARY_DIR} ${TORCH_INCLUDE_DIR}/..)
endif()

if(OFFGRID_FUZZ)
  add_executable(offgrid_fuzz fuzz/fuzz_readers.cpp)
  offgrid_configure_host(offgrid_fuzz)
  set_target_properties(offgrid_fuzz PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  target_link_libraries(offgrid_fuzz PRIVATE offgrid::io)
  target_link_options(offgrid_fuzz PRIVATE -fsanitize=fuzzer)
endif()
