# Modules see include/ alone, which proves that the public API is enough to write them.
function(offgrid_modules family)
  offgrid_family_part(${family} offgrid_${family}_modules ${ARGN})
  offgrid_configure_host(offgrid_${family}_modules)
  target_include_directories(offgrid_${family}_modules PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
endfunction()

offgrid_modules(attention
  attention/decoder.cpp attention/layers.cpp attention/neighborhood.cpp attention/sphere.cpp
  attention/split.cpp)
offgrid_modules(graph
  graph/atomistic.cpp graph/edge_conv.cpp graph/gat_conv.cpp graph/gcn_conv.cpp
  graph/gin_conv.cpp graph/graph_attention.cpp graph/interaction.cpp graph/linear.cpp
  graph/parts.cpp graph/sage_conv.cpp)
offgrid_modules(core common/module_tree.cpp common/shared_statistics.cpp)
offgrid_modules(points
  points/batch_norm.cpp points/grouping.cpp points/layers.cpp points/pointnet2.cpp
  points/pointnext.cpp)
offgrid_modules(scatter scatter/pooling.cpp)
offgrid_modules(sphere sphere/bands.cpp sphere/ensemble.cpp sphere/layers.cpp sphere/spectral.cpp)
offgrid_modules(voxels voxels/convolution.cpp voxels/serialized.cpp)
