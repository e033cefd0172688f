offgrid_family(training
  HOST
    autocast.cpp
    backends.cpp
    captured_call.cpp
    captured_step.cpp
    checkpoint.cpp
    collectives.cpp
    communicator.cpp
    data_order.cpp
    data_parallel.cpp
    domain.cpp
    fused_adam.cpp
    gradient_sum.cpp
    loss_scaler.cpp
    optimizer_state.cpp
    prefix_hint.cpp
    process_group.cpp
    recompute.cpp
    replay.cpp
    schedule.cpp
    sharded.cpp
    tied.cpp
    weights.cpp)
offgrid_objects_of(objects training)
offgrid_public_library(offgrid_train train ${objects})
target_link_libraries(offgrid_train PUBLIC offgrid::io)
set_source_files_properties(prefix_hint.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)

# libtorch holds the code of both backends, but its headers for them include ones that it lacks.
set(definitions USE_DISTRIBUTED)
set(folders)
find_path(GLOO_INCLUDE_DIR gloo/algorithm.h HINTS ${TORCH_INCLUDE_DIR})
if(GLOO_INCLUDE_DIR)
  list(APPEND definitions OFFGRID_WITH_GLOO USE_C10D_GLOO)
  list(APPEND folders ${GLOO_INCLUDE_DIR})
else()
  message(STATUS "Gloo's headers were not found: offgrid will not train on several CPU processes")
endif()
if(OFFGRID_CUDA)
  # The layout of libtorch's classes depends on NCCL's version, so a wheel's own copy comes first.
  find_path(NCCL_INCLUDE_DIR nccl.h
    HINTS ${TORCH_INCLUDE_DIR}/../../nvidia/nccl/include ${TORCH_INCLUDE_DIR})
  if(NCCL_INCLUDE_DIR)
    list(APPEND definitions OFFGRID_WITH_NCCL USE_C10D_NCCL)
    list(APPEND folders ${NCCL_INCLUDE_DIR})
  else()
    message(STATUS "NCCL's header was not found: offgrid will not train on several GPUs")
  endif()
endif()
target_include_directories(offgrid_training_host SYSTEM PRIVATE ${folders})
set_source_files_properties(backends.cpp PROPERTIES
  COMPILE_DEFINITIONS "${definitions}" SKIP_PRECOMPILE_HEADERS ON)
