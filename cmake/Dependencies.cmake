# Small dependencies come from the system if it has them, else from a pinned tag.

find_package(OpenMP REQUIRED COMPONENTS CXX)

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
function(offgrid_find_optional name header files)
  string(TOUPPER ${name} prefix)
  if(NOT OFFGRID_${prefix})
    return()
  endif()
  find_path(${prefix}_INCLUDE_DIR ${header} PATH_SUFFIXES lib${name})
  find_library(${prefix}_LIBRARY ${name})
  if(${prefix}_INCLUDE_DIR AND ${prefix}_LIBRARY)
    add_library(offgrid_${name} INTERFACE IMPORTED GLOBAL)
    target_include_directories(offgrid_${name} INTERFACE ${${prefix}_INCLUDE_DIR})
    target_link_libraries(offgrid_${name} INTERFACE ${${prefix}_LIBRARY})
  else()
    message(STATUS "lib${name} was not found: offgrid will not read ${files} files")
  endif()
endfunction()
offgrid_find_optional(netcdf netcdf.h NetCDF)
offgrid_find_optional(lzf lzf.h "compressed PCD")
find_path(STB_INCLUDE_DIR stb_image_write.h PATH_SUFFIXES stb)

if(OFFGRID_TESTS)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(GTest
    GIT_REPOSITORY https://github.com/google/googletest GIT_TAG v1.14.0 GIT_SHALLOW ON SYSTEM
    FIND_PACKAGE_ARGS)
  FetchContent_MakeAvailable(GTest)
endif()
