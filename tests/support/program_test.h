// A suite that runs one of the example programs, on each device.
#pragma once

#include <cstdlib>
#include <fstream>
#include <iterator>
#include <string>
#include <utility>

#include "support/testing.h"

namespace offgrid::test {

class ProgramTest : public DeviceTest {
 protected:
  explicit ProgramTest(std::string program) : program_(std::move(program)) {}

  // Runs in `folder`, leaves the files "stdout" and "stderr" there, and returns the exit status.
  [[nodiscard]] int run(const std::string& options) const {
    const std::string command =
        c10::str("cd '", folder.path().string(), "' && '", OFFGRID_PROGRAM_DIR, "/", program_,
                 "' --device ", device(), " ", options, " >stdout 2>stderr");
    return WEXITSTATUS(std::system(command.c_str()));  // NOLINT(bugprone-command-processor)
  }

  [[nodiscard]] std::string text_of(const char* name) const {
    std::ifstream file(folder.path() / name);
    return {std::istreambuf_iterator<char>(file), {}};
  }

  void expect_failure(const std::string& options, const std::string& cause) const {
    EXPECT_EQ(run(options), 1) << options;
    EXPECT_NE(text_of("stderr").find(cause), std::string::npos) << text_of("stderr");
  }

  ScratchFolder folder;

 private:
  std::string program_;
};

}  // namespace offgrid::test
