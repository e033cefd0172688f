set(families core segment spatial norm scatter graph points voxels sphere attention transformer)
foreach(family IN LISTS families)
  add_subdirectory(${family})
endforeach()
add_subdirectory(${PROJECT_SOURCE_DIR}/modules ${PROJECT_BINARY_DIR}/modules)

# Ops register themselves as the library loads, so a program that calls them only by name refers to
# none of its symbols. Both forms keep the linker from dropping them.
offgrid_objects_of(objects ${families})
offgrid_public_library(offgrid offgrid ${objects})
target_link_options(offgrid PRIVATE ${OpenMP_CXX_FLAGS})
target_link_libraries(offgrid INTERFACE
  "-Wl,--push-state,--no-as-needed,$<TARGET_FILE:offgrid::offgrid>,--pop-state")

add_library(offgrid_archive STATIC ${objects})
add_library(offgrid::archive ALIAS offgrid_archive)
set_target_properties(offgrid_archive PROPERTIES
  EXPORT_NAME archive OUTPUT_NAME offgrid ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
  CUDA_STANDARD 17 # else it takes a parent's CMAKE_CXX_STANDARD, which CMake may not know for nvcc
  LINKER_LANGUAGE CXX EXCLUDE_FROM_ALL $<NOT:$<BOOL:${OFFGRID_INSTALL}>>)
target_link_libraries(offgrid_archive PUBLIC offgrid::libtorch $<$<BOOL:${OFFGRID_CUDA}>:CUDA::cudart>)
add_library(offgrid_static INTERFACE)
add_library(offgrid::static ALIAS offgrid_static)
set_target_properties(offgrid_static PROPERTIES EXPORT_NAME static)
target_include_directories(offgrid_static INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(offgrid_static INTERFACE cxx_std_17)
target_link_libraries(offgrid_static INTERFACE
  $<LINK_LIBRARY:WHOLE_ARCHIVE,offgrid::archive> ${OpenMP_CXX_FLAGS})

add_subdirectory(dropin)
add_subdirectory(io)
add_subdirectory(train)
add_subdirectory(${PROJECT_SOURCE_DIR}/modules/models ${PROJECT_BINARY_DIR}/models)
