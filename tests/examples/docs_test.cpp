// Runs the examples of the docs that have a main(). tests/docs/ExtractExamples.cmake lists them.
#include <filesystem>

#include "support/testing.h"

namespace {

// In an empty folder, since some write files.
void run_doc_example(void (*example)()) {
  const offgrid::test::ScratchFolder folder;
  const auto before = std::filesystem::current_path();
  std::filesystem::current_path(folder.path());
  EXPECT_NO_THROW(example());
  std::filesystem::current_path(before);
}

}  // namespace

#define OFFGRID_DOC_EXAMPLE(name) \
  namespace name {                \
  void run();                     \
  }                               \
  TEST(DocExamples, name) { run_doc_example(name::run); }

#include "doc_examples.inc"
