# Whole networks. They read their makers' files, so they are a library of their own.
offgrid_public_library(offgrid_models models
  causal_lm.cpp decoder_config.cpp fourcastnet3.cpp generation.cpp mesh_graph_net.cpp painn.cpp
  point_transformer.cpp pointnext.cpp potential.cpp schnet.cpp sfno.cpp spunet.cpp
  voxel_backbone.cpp)
target_link_libraries(offgrid_models
  PUBLIC offgrid::offgrid offgrid::train PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
