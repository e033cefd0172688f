# Finds the libtorch to build against.

if(OFFGRID_CUDA)
  # find_package(Torch) turns this list into nvcc flags, and ignores CMAKE_CUDA_ARCHITECTURES.
  if(NOT DEFINED TORCH_CUDA_ARCH_LIST AND NOT DEFINED ENV{TORCH_CUDA_ARCH_LIST})
    set(TORCH_CUDA_ARCH_LIST "8.0;9.0+PTX")
    set(machine --this-machine) # with a list, the build may be meant for another one
  endif()
  find_package(Torch 2.10 REQUIRED GLOBAL) # a parent project links these targets too
  if(NOT TARGET torch_cuda)
    message(FATAL_ERROR "The libtorch in ${TORCH_INSTALL_PREFIX} has no CUDA support. "
                        "Name one that has in CMAKE_PREFIX_PATH, or pass -DOFFGRID_CUDA=OFF.")
  endif()
  enable_language(CUDA)
  execute_process(OUTPUT_VARIABLE obstacle OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND
    ${CMAKE_CURRENT_LIST_DIR}/cuda_obstacle.sh ${CMAKE_CUDA_COMPILER} ${TORCH_INSTALL_PREFIX} ${machine})
  if(CMAKE_CUDA_FLAGS MATCHES "arch=compute_([1-7])([0-9]),")
    string(CONCAT obstacle "TORCH_CUDA_ARCH_LIST asks for ${CMAKE_MATCH_1}.${CMAKE_MATCH_2}, "
      "and offgrid needs 8.0 or newer")
  endif()
  if(obstacle)
    message(FATAL_ERROR "offgrid cannot use CUDA: ${obstacle}. -DOFFGRID_CUDA=OFF builds for the CPU.")
  endif()
  string(REGEX MATCH "code=sm_90" offgrid_builds_hopper "${CMAKE_CUDA_FLAGS}")
endif()

include(${CMAKE_CURRENT_LIST_DIR}/LibtorchTarget.cmake)
if(OFFGRID_FOUND_TORCH VERSION_LESS 2.10)
  message(FATAL_ERROR "offgrid needs libtorch 2.10 or newer, but the one in ${TORCH_INCLUDE_DIR} "
                      "is ${OFFGRID_FOUND_TORCH}.")
endif()
offgrid_add_libtorch(${OFFGRID_CUDA})
