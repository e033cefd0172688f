cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

set(OFFGRID_GIT "" CACHE STRING "Build offgrid from this git URL, and do not look for it")
if(OFFGRID_GIT)
  include(FetchContent)
  FetchContent_Declare(offgrid GIT_REPOSITORY ${OFFGRID_GIT} GIT_TAG main)
  FetchContent_MakeAvailable(offgrid)
else()
  find_package(offgrid 0.1 REQUIRED)
endif()

add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE offgrid::offgrid offgrid::train)
