# Provides the `torch` target.

if(OFFGRID_CUDA)
  # find_package(Torch) turns this list into nvcc flags, and ignores CMAKE_CUDA_ARCHITECTURES.
  if(NOT DEFINED TORCH_CUDA_ARCH_LIST AND NOT DEFINED ENV{TORCH_CUDA_ARCH_LIST})
    set(TORCH_CUDA_ARCH_LIST "8.0;9.0+PTX")
  endif()
  find_package(Torch 2.10 REQUIRED GLOBAL) # a parent project links these targets too
  if(NOT TARGET torch_cuda)
    message(FATAL_ERROR "The libtorch in ${TORCH_INSTALL_PREFIX} has no CUDA support. "
                        "Name one that has in CMAKE_PREFIX_PATH, or pass -DOFFGRID_CUDA=OFF.")
  endif()
  enable_language(CUDA)
elseif(NOT TARGET torch)
  # A CUDA libtorch's own package file demands a CUDA toolkit, which its CPU half does not need.
  find_path(TORCH_INCLUDE_DIR torch/library.h REQUIRED)
  find_library(TORCH_CPU_LIBRARY torch_cpu REQUIRED)
  find_library(TORCH_C10_LIBRARY c10 REQUIRED)
  add_library(torch INTERFACE IMPORTED GLOBAL)
  target_include_directories(torch INTERFACE ${TORCH_INCLUDE_DIR}
                                             ${TORCH_INCLUDE_DIR}/torch/csrc/api/include)
  target_link_libraries(torch INTERFACE ${TORCH_CPU_LIBRARY} ${TORCH_C10_LIBRARY})
  # A conda libtorch needs the libstdc++ beside it, when linking and when running.
  cmake_path(GET TORCH_CPU_LIBRARY PARENT_PATH torch_library_dir)
  target_link_options(torch INTERFACE -L${torch_library_dir} LINKER:-rpath,${torch_library_dir})
endif()
