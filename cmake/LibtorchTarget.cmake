# Provides the target offgrid::libtorch, and OFFGRID_FOUND_TORCH, its version as MAJOR.MINOR. The
# installed package reads this file too.
#
# It wraps `torch` if find_package(Torch) has run. Otherwise it names the libraries itself: a CUDA
# libtorch's own package file demands a CUDA toolkit, which only compiling kernels needs.

# As for find_package(Torch), Torch_DIR is the folder share/cmake/Torch, and comes before any prefix.
if(TORCH_INSTALL_PREFIX OR Torch_DIR)
  find_path(TORCH_INCLUDE_DIR torch/library.h NO_DEFAULT_PATH
    HINTS ${TORCH_INSTALL_PREFIX}/include ${Torch_DIR}/../../../include)
elseif(DEFINED ENV{Torch_DIR})
  find_path(TORCH_INCLUDE_DIR torch/library.h HINTS $ENV{Torch_DIR}/../../../include)
else()
  find_path(TORCH_INCLUDE_DIR torch/library.h)
endif()
if(NOT TORCH_INCLUDE_DIR)
  message(FATAL_ERROR "offgrid needs libtorch: add its folder to CMAKE_PREFIX_PATH, "
                      "or set Torch_DIR to its share/cmake/Torch.")
endif()

block(PROPAGATE OFFGRID_FOUND_TORCH)
  file(GLOB headers ${TORCH_INCLUDE_DIR}/torch/headeronly/version.h
                    ${TORCH_INCLUDE_DIR}/torch/csrc/api/include/torch/version.h)
  set(numbers)
  foreach(header IN LISTS headers)
    file(STRINGS ${header} lines REGEX "^#define TORCH_VERSION_M(AJ|IN)OR ")
    list(APPEND numbers ${lines})
  endforeach()
  list(TRANSFORM numbers REPLACE ".* " "")
  list(JOIN numbers . OFFGRID_FOUND_TORCH)
endblock()

function(offgrid_add_libtorch with_cuda)
  if(TARGET offgrid::libtorch)
    return()
  endif()
  add_library(offgrid::libtorch INTERFACE IMPORTED GLOBAL)
  if(OFFGRID_FOUND_TORCH VERSION_GREATER_EQUAL 2.14)
    target_compile_features(offgrid::libtorch INTERFACE cxx_std_20) # its headers need it
  endif()
  # A wheel has its own CUDA libraries. The linker would otherwise take the toolkit's, such as an
  # NCCL that is too old for this libtorch.
  file(GLOB own_folders ${TORCH_INCLUDE_DIR}/../../nvidia/*/lib)
  list(TRANSFORM own_folders PREPEND LINKER:-rpath-link,)
  target_link_options(offgrid::libtorch INTERFACE ${own_folders})
  if(TARGET torch)
    target_link_libraries(offgrid::libtorch INTERFACE torch)
    return()
  endif()
  find_library(TORCH_CPU_LIBRARY torch_cpu HINTS ${TORCH_INCLUDE_DIR}/../lib NO_DEFAULT_PATH)
  find_library(TORCH_CPU_LIBRARY torch_cpu REQUIRED)
  cmake_path(GET TORCH_CPU_LIBRARY PARENT_PATH folder)
  target_include_directories(offgrid::libtorch INTERFACE
    ${TORCH_INCLUDE_DIR} ${TORCH_INCLUDE_DIR}/torch/csrc/api/include)
  target_link_libraries(offgrid::libtorch INTERFACE ${TORCH_CPU_LIBRARY} ${folder}/libc10.so)
  if(with_cuda)
    # Nothing names a symbol of the library that registers libtorch's CUDA kernels.
    target_link_libraries(offgrid::libtorch INTERFACE ${folder}/libc10_cuda.so
      "-Wl,--push-state,--no-as-needed,${folder}/libtorch_cuda.so,--pop-state")
  endif()
  # A conda libtorch needs the libstdc++ beside it, when linking and when running.
  target_link_options(offgrid::libtorch INTERFACE -L${folder} LINKER:-rpath,${folder})
endfunction()
