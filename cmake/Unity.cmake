# Unity builds. Loading libtorch's headers and instantiating their templates costs more than most of
# our files do, so the files of a folder are compiled together. Their private names must differ.

# More would make an edit to one file slow to rebuild.
set(offgrid_files_per_unit 8)

# Puts a target's sources into units by folder. A file with flags of its own stays alone, and so
# does a generated one, which the linter must not need.
function(offgrid_group_sources target)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "^[^$/].*\\.cpp$")
  foreach(source IN LISTS sources)
    get_source_file_property(is_alone ${source} SKIP_PRECOMPILE_HEADERS)
    get_source_file_property(is_generated ${source} GENERATED)
    if(is_alone OR is_generated)
      continue()
    endif()
    cmake_path(GET source PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER "${folder}_" folder)
    math(EXPR part "(0${count_${folder}}) / ${offgrid_files_per_unit}")
    math(EXPR count_${folder} "0${count_${folder}} + 1")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder}${part})
  endforeach()
endfunction()

function(offgrid_use_unity_build target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # g++ takes every included file for a header, in which a type may not use an unnamed namespace.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  # Deferred, since the folder's CMakeLists.txt may still add sources.
  cmake_language(EVAL CODE "cmake_language(DEFER CALL offgrid_group_sources ${target})")
endfunction()
