// Runs the examples of the docs that have a main(). tests/docs/ExtractExamples.cmake lists them.
#include <filesystem>
#include <functional>
#include <iostream>
#include <sstream>
#include <string>
#include <string_view>

#include "offgrid/io/netcdf.h"

#include "support/testing.h"

namespace {

// In an empty folder, since some write files.
void run_doc_example(const std::function<void()>& example) {
  const offgrid::test::ScratchFolder folder;
  const auto before = std::filesystem::current_path();
  std::filesystem::current_path(folder.path());
  EXPECT_NO_THROW(example());
  std::filesystem::current_path(before);
}

// A program of the tutorial trains on a sample that it writes. It ends by printing "test error X,
// against Y", for the model that it saved and loaded again, and for a guess without a model.
void expect_tutorial_learns(std::string_view page, int (*program)(int, char**)) {
  if (page == "fields_1" && !offgrid::io::has_netcdf()) {
    GTEST_SKIP() << "this build has no netcdf-c";
  }
  const std::ostringstream output;
  std::streambuf* const console = std::cout.rdbuf(output.rdbuf());
  run_doc_example([&] { EXPECT_EQ(program(0, nullptr), 0); });
  std::cout.rdbuf(console);

  const std::string text = output.str();
  const auto number_after = [&](std::string_view words) {
    const size_t place = text.rfind(words);
    return place == std::string::npos ? offgrid::test::kNan
                                      : std::stod(text.substr(place + words.size()));
  };
  EXPECT_LT(number_after("test error "), number_after(", against ") / 3) << text;
}

}  // namespace

#define OFFGRID_DOC_EXAMPLE(name) \
  namespace name {                \
  void run();                     \
  }                               \
  TEST(DocExamples, name) { run_doc_example(name::run); }

#define OFFGRID_TUTORIAL(name)    \
  namespace name {                \
  int run(int argc, char** argv); \
  }                               \
  TEST(Tutorial, name) { expect_tutorial_learns(#name, name::run); }

#include "doc_examples.inc"
