# Examples see include/ alone, as any user's program does.
function(offgrid_example_library target)
  add_library(${target} STATIC ${ARGN})
  offgrid_configure_host(${target})
  target_include_directories(${target} PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
endfunction()

# A program that links the libraries named after LINKS, or else the shared ones.
function(offgrid_example target)
  cmake_parse_arguments(PARSE_ARGV 1 program "" "" LINKS)
  if(NOT program_LINKS)
    set(program_LINKS offgrid::offgrid offgrid::io offgrid::train offgrid::models)
  endif()
  add_executable(${target} ${program_UNPARSED_ARGUMENTS})
  offgrid_configure_host(${target})
  target_link_libraries(${target} PRIVATE offgrid_examples_common ${program_LINKS})
  # The torch wheel's libtorch.so exports a std::filesystem::remove_all that crashes. The first
  # library on the link line wins.
  target_link_options(${target} PRIVATE
    $<$<CXX_COMPILER_ID:GNU>:LINKER:--push-state,--no-as-needed,-lstdc++,--pop-state>)
  # For the precompiled header, which was built for a shared library.
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
endfunction()

offgrid_example_library(offgrid_examples_common
  common/command_line.cpp
  common/configuration.cpp
  common/fingerprint.cpp
  common/history.cpp
  common/learning_curve.cpp
  common/loop.cpp
  common/progress.cpp
  common/run_folder.cpp
  common/run_options.cpp
  common/saved_run.cpp
  common/stop_signal.cpp
  common/trainer.cpp)
target_link_libraries(offgrid_examples_common PUBLIC cxxopts::cxxopts nlohmann_json::nlohmann_json)
# Without std::regex, cxxopts compiles in a third of the time.
target_compile_definitions(offgrid_examples_common PUBLIC CXXOPTS_NO_REGEX)
if(STB_INCLUDE_DIR)
  target_sources(offgrid_examples_common PRIVATE common/picture.cpp)
  target_include_directories(offgrid_examples_common SYSTEM PRIVATE ${STB_INCLUDE_DIR})
else()
  target_sources(offgrid_examples_common PRIVATE common/picture_absent.cpp)
endif()

offgrid_example_library(offgrid_graph_parts
  train_graph/classifier.cpp
  train_graph/graphs.cpp
  train_graph/layers.cpp
  train_graph/node_norm.cpp
  train_graph/padded_batches.cpp)
target_link_libraries(offgrid_graph_parts PUBLIC offgrid::offgrid offgrid::io)

offgrid_example(train_graph
  train_graph/graph_task.cpp
  train_graph/main.cpp
  train_graph/node_task.cpp)
target_link_libraries(train_graph PRIVATE offgrid_graph_parts)

offgrid_example(train_molecules
  train_molecules/batches.cpp
  train_molecules/dynamics.cpp
  train_molecules/main.cpp
  train_molecules/network.cpp
  train_molecules/parity_plot.cpp
  train_molecules/structures.cpp
  train_molecules/training.cpp
  train_molecules/verlet.cpp)

offgrid_example(train_points
  train_points/folders.cpp
  train_points/main.cpp
  train_points/model.cpp
  train_points/predict.cpp
  train_points/scene.cpp
  train_points/scene_model.cpp
  train_points/scene_set.cpp
  train_points/scene_training.cpp
  train_points/shapes.cpp
  train_points/solids.cpp
  train_points/top_view.cpp
  train_points/training.cpp)

# This is the demo, so it holds the families that it uses and does not wait for the others.
offgrid_objects_of(objects core segment sphere io_tensors io_netcdf training weather_models)
offgrid_example(train_sphere
  train_sphere/chains.cpp
  train_sphere/chart.cpp
  train_sphere/forecaster.cpp
  train_sphere/main.cpp
  train_sphere/map.cpp
  train_sphere/networks.cpp
  train_sphere/predict.cpp
  train_sphere/problem.cpp
  train_sphere/scores.cpp
  train_sphere/survey.cpp
  train_sphere/training.cpp
  train_sphere/weather.cpp
  ${objects}
  LINKS $<TARGET_NAME_IF_EXISTS:offgrid_netcdf> ${OpenMP_CXX_FLAGS})

offgrid_example(train_text
  train_text/causal_task.cpp
  train_text/corpus.cpp
  train_text/decoder.cpp
  train_text/encoder.cpp
  train_text/main.cpp
  train_text/masked_task.cpp
  train_text/tasks.cpp)

offgrid_example(deploy deploy/main.cpp)

offgrid_example(offgrid_bench
  benchmark/attention.cpp
  benchmark/clouds.cpp
  benchmark/decoder_attention.cpp
  benchmark/decoder_networks.cpp
  benchmark/dice.cpp
  benchmark/geometry.cpp
  benchmark/graph.cpp
  benchmark/main.cpp
  benchmark/measure.cpp
  benchmark/point_layers.cpp
  benchmark/point_ops.cpp
  benchmark/report.cpp
  benchmark/scans.cpp
  benchmark/scatter.cpp
  benchmark/skewed.cpp
  benchmark/sphere.cpp
  benchmark/sweep.cpp
  benchmark/voxels.cpp
  benchmark/weather.cpp
  benchmark/zipf.cpp)
# A rival must be as fast as the compiler can make it, and at::parallel_for needs OpenMP.
set_source_files_properties(benchmark/scans.cpp PROPERTIES
  COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(benchmark/point_ops.cpp PROPERTIES
  COMPILE_FLAGS "${OpenMP_CXX_FLAGS}" SKIP_PRECOMPILE_HEADERS ON)
target_link_options(offgrid_bench PRIVATE ${OpenMP_CXX_FLAGS})
