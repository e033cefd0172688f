// A suite that runs one of the example programs, on each device.
#pragma once

#include <string>
#include <utility>

#include "support/process.h"
#include "support/testing.h"

namespace offgrid::test {

class ProgramTest : public DeviceTest {
 protected:
  explicit ProgramTest(std::string program) : program_(std::move(program)) {}

  [[nodiscard]] std::string command(const std::string& options) const {
    return c10::str("'", OFFGRID_PROGRAM_DIR, "/", program_, "' --device ", device(), " ", options);
  }

  // Runs in `folder`, leaves the files "run.out" and "run.err" there, and returns the exit status.
  [[nodiscard]] int run(const std::string& options) const {
    return Process(folder.path(), "run", command(options)).wait();
  }

  [[nodiscard]] std::string text_of(const std::string& name) const {
    return read_all(folder.path() / name);
  }

  void expect_failure(const std::string& options, const std::string& cause) const {
    EXPECT_EQ(run(options), 1) << options;
    EXPECT_NE(text_of("run.err").find(cause), std::string::npos) << text_of("run.err");
  }

  ScratchFolder folder;

 private:
  std::string program_;
};

}  // namespace offgrid::test
