offgrid_family(io_tensors
  HOST
    device_faults.cpp
    files.cpp
    npy.cpp
    number_table.cpp
    safetensors.cpp
    safetensors_shards.cpp
    text.cpp
    text_file.cpp)
target_link_libraries(offgrid_io_tensors_host PRIVATE nlohmann_json::nlohmann_json)

offgrid_family(io_graphs
  HOST
    graphs/edge_list.cpp
    graphs/linqs.cpp
    graphs/node_dataset.cpp
    graphs/python_dict.cpp
    graphs/tu_dataset.cpp)

offgrid_family(io_atoms HOST atoms/comment_line.cpp atoms/elements.cpp atoms/read_xyz.cpp atoms/write_xyz.cpp)

offgrid_family(io_clouds
  HOST
    clouds/cloud_precision.cpp
    clouds/faces.cpp
    clouds/las.cpp
    clouds/off.cpp
    clouds/pcd.cpp
    clouds/ply.cpp
    clouds/point_cloud.cpp
    clouds/point_list.cpp)
target_compile_definitions(offgrid_io_clouds_host PRIVATE OFFGRID_LZF=$<TARGET_EXISTS:offgrid_lzf>)
target_link_libraries(offgrid_io_clouds_host PRIVATE $<TARGET_NAME_IF_EXISTS:offgrid_lzf>)

if(TARGET offgrid_netcdf)
  offgrid_family(io_netcdf
    HOST
      netcdf/calendar.cpp netcdf/file.cpp netcdf/layout.cpp netcdf/roles.cpp netcdf/series.cpp
      netcdf/time.cpp netcdf/values.cpp netcdf/write.cpp)
  target_link_libraries(offgrid_io_netcdf_host PRIVATE offgrid_netcdf)
  # Nothing builds this. It tells the linter how the other choice compiles.
  add_library(offgrid_io_netcdf_absent OBJECT EXCLUDE_FROM_ALL netcdf/absent.cpp)
  offgrid_configure_host(offgrid_io_netcdf_absent)
else()
  offgrid_family(io_netcdf HOST netcdf/absent.cpp)
endif()

offgrid_objects_of(objects io_tensors io_graphs io_atoms io_clouds io_netcdf)
offgrid_public_library(offgrid_io io ${objects})
foreach(library offgrid_lzf offgrid_netcdf)
  if(TARGET ${library})
    target_link_libraries(offgrid_io PRIVATE ${library})
  endif()
endforeach()
