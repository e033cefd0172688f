# Writes the C++ blocks of Markdown pages into one test file. Each is compiled in a namespace of its
# own, and one that has a main() is also run.
# usage: cmake -DPAGES=a.md;b.md -DOUTPUT=file.cpp -P ExtractExamples.cmake

set(includes "#include \"support/testing.h\"\n")
set(examples "")
foreach(page IN LISTS PAGES)
  cmake_path(GET page STEM name)
  file(READ ${page} rest)
  set(count 0)
  while(rest MATCHES "```cpp\n([^`]*)```(.*)")
    set(code "${CMAKE_MATCH_1}")
    set(rest "${CMAKE_MATCH_2}")
    math(EXPR count "${count} + 1")
    set(id ${name}_${count})

    string(REGEX MATCHALL "#include [^\n]*\n" own_includes "${code}")
    string(APPEND includes ${own_includes})
    string(REGEX REPLACE "#include [^\n]*\n" "" code "${code}")
    string(REPLACE "int main()" "void run()" body "${code}")
    string(APPEND examples "namespace ${id} {\n${body}}\n")
    if(NOT body STREQUAL code)
      string(APPEND examples "TEST(DocExamples, ${id}) {\n"
        "  const offgrid::test::ScratchFolder folder;\n"
        "  const auto before = std::filesystem::current_path();\n"
        "  std::filesystem::current_path(folder.path());\n"
        "  EXPECT_NO_THROW(${id}::run());\n"
        "  std::filesystem::current_path(before);\n"
        "}\n")
    endif()
  endwhile()
endforeach()
file(WRITE ${OUTPUT}.new "${includes}${examples}")
file(COPY_FILE ${OUTPUT}.new ${OUTPUT} ONLY_IF_DIFFERENT)
