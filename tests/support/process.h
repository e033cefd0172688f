// A program that runs beside the test.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include <sys/types.h>

namespace offgrid::test {

class Process {
 public:
  // `command` is for the shell, in `folder`, and may start with variables. Its output goes to the
  // files NAME.out and NAME.err there.
  Process(const std::filesystem::path& folder, const std::string& name, const std::string& command);
  ~Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  void send(int signal) const;

  // The exit status, or 128 plus the signal that ended it.
  int wait();

  [[nodiscard]] std::string output() const;
  [[nodiscard]] std::string errors() const;

 private:
  std::filesystem::path logs_;
  pid_t id_ = 0;
};

// Call from SetUp. Skips the test in a build without Gloo, and keeps Gloo to the loopback
// interface.
void require_gloo();

// A port of the loopback interface that was free just now.
int free_port();

// False if it does not come true within two minutes.
bool eventually(const std::function<bool()>& condition);

std::string read_all(const std::filesystem::path& path);

}  // namespace offgrid::test
