# Settings that all of this project's targets share.

include(${CMAKE_CURRENT_LIST_DIR}/Unity.cmake)

function(offgrid_configure target)
  set_target_properties(${target} PROPERTIES
    CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON CXX_EXTENSIONS OFF
    CUDA_STANDARD 17 # CMake 3.25 knows no later one
    CUDA_RUNTIME_LIBRARY Shared
    POSITION_INDEPENDENT_CODE ON VISIBILITY_INLINES_HIDDEN ON)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_compile_definitions(${target} PRIVATE OFFGRID_CUDA=$<BOOL:${OFFGRID_CUDA}>)
  # Parameter structs leave unused members out of their initialisers on purpose.
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wshadow -Wno-missing-field-initializers>
    $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>)
  if(OFFGRID_WERROR)
    target_compile_options(${target} PRIVATE
      $<$<COMPILE_LANGUAGE:CXX>:-Werror>
      $<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings -Xcompiler=-Werror>)
  endif()
endfunction()

# For code that includes libtorch. Its time goes into kernels, so it is built for quick compilation
# and shares one precompiled header.
function(offgrid_configure_host target)
  offgrid_configure(${target})
  target_link_libraries(${target} PUBLIC offgrid::libtorch)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1> -fPIC)
  # g++ would scan libtorch's declarations for garbage again and again, and free little. This lets
  # its heap reach 2 GB first.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=2000000>)
  # libtorch is built with it, and at::RecordFunction has another layout without.
  target_compile_definitions(${target} PRIVATE NDEBUG)
  # Later clangs mangle some of libtorch's templates otherwise than the g++ that built it.
  if(CMAKE_CXX_COMPILER_ID STREQUAL Clang AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 18)
    target_compile_options(${target} PRIVATE -fclang-abi-compat=17)
  endif()
  set_target_properties(${target} PROPERTIES DEFINE_SYMBOL "")
  if(NOT target STREQUAL "offgrid_header")
    target_precompile_headers(${target} REUSE_FROM offgrid_header)
  endif()
  if(OFFGRID_UNITY)
    offgrid_use_unity_build(${target})
  endif()
endfunction()

# A shared library that users link, as offgrid::NAME.
function(offgrid_public_library target name)
  add_library(${target} SHARED ${ARGN})
  add_library(offgrid::${name} ALIAS ${target})
  offgrid_configure_host(${target})
  # A minor version may change the layout of structs, so an older program must not load it.
  set_target_properties(${target} PROPERTIES
    EXPORT_NAME ${name} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  target_include_directories(${target}
    PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_features(${target} PUBLIC cxx_std_17)
endfunction()

file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/header_owner.cpp CONTENT "")
add_library(offgrid_header OBJECT ${PROJECT_BINARY_DIR}/header_owner.cpp)
offgrid_configure_host(offgrid_header)
target_precompile_headers(offgrid_header PRIVATE <torch/torch.h> <torch/library.h>)
