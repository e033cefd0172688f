# The libraries are put together from families. Each is a target, offgrid_NAME, that builds some
# object libraries. So one family can be built alone, and a program can link only those that it uses.

add_custom_target(offgrid_kernels) # those of all families

# Adds an object library to a family.
function(offgrid_family_part family target)
  add_library(${target} OBJECT ${ARGN})
  if(NOT TARGET offgrid_${family})
    add_custom_target(offgrid_${family})
  endif()
  add_dependencies(offgrid_${family} ${target})
  set_property(TARGET offgrid_${family} APPEND PROPERTY OFFGRID_OBJECTS $<TARGET_OBJECTS:${target}>)
endfunction()

# offgrid_family(NAME [HOST files] [CPU files] [CUDA files]) makes offgrid_NAME_host, which includes
# libtorch, and offgrid_NAME_kernels, which does not and so is quick to compile.
function(offgrid_family name)
  cmake_parse_arguments(PARSE_ARGV 1 files "" "" "HOST;CPU;CUDA")
  if(files_HOST)
    offgrid_family_part(${name} offgrid_${name}_host ${files_HOST})
    offgrid_configure_host(offgrid_${name}_host)
    target_include_directories(offgrid_${name}_host PRIVATE ${PROJECT_SOURCE_DIR}/src)
  endif()
  if(files_CPU OR (OFFGRID_CUDA AND files_CUDA))
    set(kernels offgrid_${name}_kernels)
    offgrid_family_part(${name} ${kernels} ${files_CPU})
    if(OFFGRID_CUDA)
      target_sources(${kernels} PRIVATE ${files_CUDA})
    endif()
    add_dependencies(offgrid_kernels ${kernels})
    offgrid_configure(${kernels})
    target_include_directories(${kernels} PRIVATE ${PROJECT_SOURCE_DIR}/src)
    # SIMD packs never cross a call that is not inlined, so their calling convention does not matter.
    # The kernels vectorise by hand, and g++ 12's -O3 vectoriser crashes on them.
    target_compile_options(${kernels} PRIVATE
      $<$<COMPILE_LANGUAGE:CXX>:-Wno-psabi -fno-math-errno $<$<CONFIG:Release>:-O2>>)
  endif()
endfunction()

# Sets `result` to the object files of the families that follow it.
function(offgrid_objects_of result)
  set(all)
  foreach(family IN LISTS ARGN)
    get_target_property(objects offgrid_${family} OFFGRID_OBJECTS)
    list(APPEND all ${objects})
  endforeach()
  set(${result} ${all} PARENT_SCOPE)
endfunction()
