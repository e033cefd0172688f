# Small dependencies come from the system if it has them, else from a pinned tag.

include(FetchContent)

FetchContent_Declare(nlohmann_json
  GIT_REPOSITORY https://github.com/nlohmann/json GIT_TAG v3.11.3 GIT_SHALLOW ON SYSTEM
  FIND_PACKAGE_ARGS 3.11)
FetchContent_MakeAvailable(nlohmann_json)

if(OFFGRID_EXAMPLES OR OFFGRID_TESTS)
  FetchContent_Declare(cxxopts
    GIT_REPOSITORY https://github.com/jarro2783/cxxopts GIT_TAG v3.2.1 GIT_SHALLOW ON SYSTEM
    FIND_PACKAGE_ARGS)
  FetchContent_MakeAvailable(cxxopts)
endif()

# These three are optional, so that a machine with no network builds all the rest.
if(OFFGRID_NETCDF)
  find_path(NETCDF_INCLUDE_DIR netcdf.h)
  find_library(NETCDF_LIBRARY netcdf)
  if(NETCDF_INCLUDE_DIR AND NETCDF_LIBRARY)
    add_library(offgrid_netcdf INTERFACE IMPORTED GLOBAL)
    target_include_directories(offgrid_netcdf INTERFACE ${NETCDF_INCLUDE_DIR})
    target_link_libraries(offgrid_netcdf INTERFACE ${NETCDF_LIBRARY})
  else()
    message(STATUS "netcdf-c was not found: offgrid will not read NetCDF files")
  endif()
endif()
if(OFFGRID_LZF)
  find_path(LZF_INCLUDE_DIR lzf.h PATH_SUFFIXES liblzf)
  find_library(LZF_LIBRARY lzf)
  if(LZF_INCLUDE_DIR AND LZF_LIBRARY)
    add_library(offgrid_lzf INTERFACE IMPORTED GLOBAL)
    target_include_directories(offgrid_lzf INTERFACE ${LZF_INCLUDE_DIR})
    target_link_libraries(offgrid_lzf INTERFACE ${LZF_LIBRARY})
  else()
    message(STATUS "liblzf was not found: offgrid will not read compressed PCD files")
  endif()
endif()
find_path(STB_INCLUDE_DIR stb_image_write.h PATH_SUFFIXES stb)

if(OFFGRID_TESTS)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(GTest
    GIT_REPOSITORY https://github.com/google/googletest GIT_TAG v1.14.0 GIT_SHALLOW ON SYSTEM
    FIND_PACKAGE_ARGS)
  FetchContent_MakeAvailable(GTest)
endif()
