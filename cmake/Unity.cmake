# Unity builds. Loading libtorch's headers and instantiating their templates costs more than most of
# our files do, so the files of a target are compiled together. Their private names must differ.

# More would make an edit to one file slow to rebuild. The linter raises it.
set(OFFGRID_FILES_PER_UNIT 8 CACHE STRING "The most host files to compile as one")
mark_as_advanced(OFFGRID_FILES_PER_UNIT)

# Puts a target's sources into units. They share one with the other folders of their target, unless
# it has the property OFFGRID_UNIT_PER_FOLDER. A file with flags of its own stays alone, and so does
# a generated one, which the linter must not need.
function(offgrid_group_sources target)
  set(folder "")
  get_target_property(is_per_folder ${target} OFFGRID_UNIT_PER_FOLDER)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "^[^$/].*\\.cpp$")
  foreach(source IN LISTS sources)
    get_source_file_property(is_alone ${source} SKIP_PRECOMPILE_HEADERS)
    get_source_file_property(is_generated ${source} GENERATED)
    if(is_alone OR is_generated)
      continue()
    endif()
    if(is_per_folder)
      cmake_path(GET source PARENT_PATH folder)
    endif()
    string(MAKE_C_IDENTIFIER "${folder}_" group)
    math(EXPR part "(0${count_${group}}) / ${OFFGRID_FILES_PER_UNIT}")
    math(EXPR count_${group} "0${count_${group}} + 1")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group}${part})
  endforeach()
endfunction()

function(offgrid_use_unity_build target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # g++ takes every included file for a header, in which a type may not use an unnamed namespace.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  # Deferred, since the folder's CMakeLists.txt may still add sources.
  cmake_language(EVAL CODE "cmake_language(DEFER CALL offgrid_group_sources ${target})")
endfunction()
