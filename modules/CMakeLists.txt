# Modules see include/ alone, which proves that the public API is enough to write them.
add_library(offgrid_modules OBJECT
  attention/layers.cpp
  graph/gat_conv.cpp
  graph/gcn_conv.cpp
  graph/gin_conv.cpp
  graph/parts.cpp
  graph/sage_conv.cpp
  points/grouping.cpp
  points/layers.cpp
  points/pointnet2.cpp
  scatter/pooling.cpp
  sphere/layers.cpp)
offgrid_configure_host(offgrid_modules)
