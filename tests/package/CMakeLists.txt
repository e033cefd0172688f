# A separate project: one program, linked to an installed offgrid in each way that could lose its ops.
cmake_minimum_required(VERSION 3.25)
project(by_name LANGUAGES CXX)

find_package(offgrid 0.1 REQUIRED COMPONENTS static)
add_link_options(LINKER:--as-needed)

add_library(caller OBJECT by_name.cpp)
target_compile_features(caller PRIVATE cxx_std_17)
target_link_libraries(caller PUBLIC offgrid::libtorch ${CMAKE_DL_LIBS})
add_executable(unlinked)
target_link_libraries(unlinked PRIVATE caller)

file(CONFIGURE OUTPUT empty.cpp CONTENT "")
foreach(kind offgrid static)
  add_executable(direct_${kind})
  target_link_libraries(direct_${kind} PRIVATE caller offgrid::${kind})
  add_library(middle_${kind} STATIC ${CMAKE_BINARY_DIR}/empty.cpp)
  target_link_libraries(middle_${kind} PRIVATE offgrid::${kind})
  add_executable(indirect_${kind})
  target_link_libraries(indirect_${kind} PRIVATE caller middle_${kind})
endforeach()

add_executable(dropin torch_scatter_by_name.cpp)
target_link_libraries(dropin PRIVATE offgrid::dropin)

# Preloaded, it makes libtorch claim to be release 2.3.
file(CONFIGURE OUTPUT other_release.cpp CONTENT
  "extern \"C\" unsigned long aoti_torch_abi_version() { return 0x0203UL << 48; }")
add_library(other_release SHARED ${CMAKE_BINARY_DIR}/other_release.cpp)
