# cmake --install, the package that find_package reads, and the CPack archive.

include(CMakePackageConfigHelpers)

set(package_folder lib/cmake/offgrid)
set(libraries offgrid offgrid_dropin offgrid_io offgrid_models offgrid_train)
set(programs)
if(OFFGRID_EXAMPLES)
  set(programs train_graph train_molecules train_points train_sphere train_text)
endif()
# They find each other wherever the tree is moved, and libtorch where it was at build time.
set_target_properties(${libraries} ${programs} PROPERTIES
  INSTALL_RPATH "$ORIGIN/../lib" INSTALL_RPATH_USE_LINK_PATH ON)

add_custom_target(offgrid_installed) # what `cmake --install` needs, which leaves out the tests
add_dependencies(offgrid_installed ${libraries} ${programs} offgrid_archive)

install(DIRECTORY include/offgrid DESTINATION include)
install(TARGETS ${libraries} EXPORT shared LIBRARY DESTINATION lib INCLUDES DESTINATION include)
install(TARGETS offgrid_archive offgrid_static EXPORT static
  ARCHIVE DESTINATION lib INCLUDES DESTINATION include)
if(programs)
  install(TARGETS ${programs} RUNTIME DESTINATION bin)
endif()
install(EXPORT shared NAMESPACE offgrid:: FILE offgridShared.cmake DESTINATION ${package_folder})
install(EXPORT static NAMESPACE offgrid:: FILE offgridStatic.cmake DESTINATION ${package_folder})

configure_file(cmake/offgridConfig.cmake.in offgridConfig.cmake @ONLY)
write_basic_package_version_file(offgridConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/LibtorchTarget.cmake ${PROJECT_BINARY_DIR}/offgridConfig.cmake
  ${PROJECT_BINARY_DIR}/offgridConfigVersion.cmake DESTINATION ${package_folder})

if(PROJECT_IS_TOP_LEVEL)
  set(flavour cpu)
  if(OFFGRID_CUDA)
    set(flavour cuda)
  endif()
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME
    offgrid-${PROJECT_VERSION}-torch${OFFGRID_FOUND_TORCH}-${flavour}-${CMAKE_SYSTEM_PROCESSOR})
  include(CPack)
endif()
