# A family of their own, so that the demo can link them alone.
offgrid_family_part(weather_models offgrid_weather_models_host fourcastnet3.cpp sfno.cpp)
offgrid_configure_host(offgrid_weather_models_host)
target_include_directories(offgrid_weather_models_host PRIVATE ${PROJECT_SOURCE_DIR}/modules)
offgrid_objects_of(objects weather_models)

# Whole networks. They read their makers' files, so they are a library of their own.
offgrid_public_library(offgrid_models models
  causal_lm.cpp decoder_config.cpp generation.cpp mesh_graph_net.cpp painn.cpp
  point_transformer.cpp pointnext.cpp potential.cpp schnet.cpp spunet.cpp voxel_backbone.cpp
  ${objects})
target_link_libraries(offgrid_models
  PUBLIC offgrid::offgrid offgrid::train PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
