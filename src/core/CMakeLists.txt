offgrid_family(core
  HOST
    checks.cpp
    faults.cpp
    kernel_log.cpp
    launch.cpp
    parallel.cpp
    runtime.cpp
  CPU
    kernel/cpu/gemm.cpp
  CUDA
    claim_word.cu)

set_source_files_properties(parallel.cpp PROPERTIES
  COMPILE_FLAGS "${OpenMP_CXX_FLAGS}" SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(faults.cpp runtime.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
if(OFFGRID_CUDA)
  target_sources(offgrid_core_host PRIVATE cuda_faults.cpp)
endif()
