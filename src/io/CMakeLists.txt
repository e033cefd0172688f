offgrid_public_library(offgrid_io io
  cloud_precision.cpp
  device_faults.cpp
  edge_list.cpp
  faces.cpp
  files.cpp
  las.cpp
  linqs.cpp
  node_dataset.cpp
  npy.cpp
  number_table.cpp
  off.cpp
  pcd.cpp
  ply.cpp
  point_cloud.cpp
  point_list.cpp
  python_dict.cpp
  safetensors.cpp
  safetensors_shards.cpp
  text.cpp
  text_file.cpp
  tu_dataset.cpp)
target_link_libraries(offgrid_io PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
if(TARGET offgrid_netcdf)
  target_sources(offgrid_io PRIVATE
    netcdf.cpp netcdf_file.cpp netcdf_roles.cpp netcdf_time.cpp netcdf_values.cpp)
  target_link_libraries(offgrid_io PRIVATE offgrid_netcdf)
else()
  target_sources(offgrid_io PRIVATE netcdf_absent.cpp)
endif()
set_source_files_properties(pcd.cpp PROPERTIES
  COMPILE_DEFINITIONS OFFGRID_LZF=$<TARGET_EXISTS:offgrid_lzf>)
if(TARGET offgrid_lzf)
  target_link_libraries(offgrid_io PRIVATE offgrid_lzf)
endif()
