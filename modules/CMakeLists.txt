# Modules see include/ alone, which proves that the public API is enough to write them.
add_library(offgrid_modules OBJECT
  attention/layers.cpp
  graph/gin_conv.cpp
  points/grouping.cpp
  points/layers.cpp
  points/pointnet2.cpp
  scatter/pooling.cpp
  sphere/layers.cpp)
offgrid_configure_host(offgrid_modules)
target_link_libraries(offgrid PRIVATE offgrid_modules)
