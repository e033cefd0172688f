offgrid_example(offgrid_tests
  large_test.cpp
  op_table_test.cpp
  reference_test.cpp
  attention/fused_test.cpp
  attention/plain.cpp
  attention/reference_ops.cpp
  attention/rows.cpp
  attention/semantics_test.cpp
  core/faults_test.cpp
  core/layering_test.cpp
  examples/train_graph_test.cpp
  examples/train_points_test.cpp
  examples/train_sphere_test.cpp
  examples/train_text_test.cpp
  io/netcdf_test.cpp
  io/npy_test.cpp
  io/point_cloud_test.cpp
  io/safetensors_test.cpp
  io/tu_dataset_test.cpp
  modules/modules_test.cpp
  modules/points_test.cpp
  points/mlp_test.cpp
  points/plain.cpp
  points/reference_ops.cpp
  points/rows.cpp
  points/search_test.cpp
  points/semantics_test.cpp
  points/taps_test.cpp
  scatter/plain.cpp
  scatter/reference_ops.cpp
  scatter/rows.cpp
  scatter/semantics_test.cpp
  segment/engine_test.cpp
  segment/index_plan_test.cpp
  segment/rows.cpp
  sphere/layer_test.cpp
  sphere/plain.cpp
  sphere/reference_ops.cpp
  sphere/rows.cpp
  sphere/semantics_test.cpp
  support/gradcheck.cpp
  support/gradcheck_test.cpp
  support/reference_case.cpp
  support/testing.cpp)
target_include_directories(offgrid_tests PRIVATE .)
target_link_libraries(offgrid_tests PRIVATE offgrid_graph_data GTest::gtest GTest::gtest_main)
target_compile_definitions(offgrid_tests PRIVATE
  OFFGRID_SOURCE_DIR="${PROJECT_SOURCE_DIR}" OFFGRID_PROGRAM_DIR="$<TARGET_FILE_DIR:train_graph>")
add_dependencies(offgrid_tests train_graph train_points train_sphere train_text)

add_test(NAME offgrid_tests COMMAND offgrid_tests --gtest_brief=1)
