offgrid_public_library(offgrid_dropin dropin torch_cluster.cpp torch_scatter.cpp)
# It has no symbol that a program could name.
target_link_libraries(offgrid_dropin PUBLIC offgrid::offgrid
  INTERFACE "-Wl,--push-state,--no-as-needed,$<TARGET_FILE:offgrid::dropin>,--pop-state")
