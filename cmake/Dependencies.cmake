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

if(OFFGRID_TESTS)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(GTest
    GIT_REPOSITORY https://github.com/google/googletest GIT_TAG v1.14.0 GIT_SHALLOW ON SYSTEM
    FIND_PACKAGE_ARGS)
  FetchContent_MakeAvailable(GTest)
endif()
