#include "support/process.h"

#include <array>
#include <chrono>
#include <csignal>
#include <fstream>
#include <iterator>
#include <thread>
#include <utility>

#include <c10/util/Exception.h>
#include <c10/util/env.h>
#include <gtest/gtest.h>
#include <netinet/in.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

namespace offgrid::test {

Process::Process(const std::filesystem::path& folder, const std::string& name,
                 const std::string& command)
    : logs_(folder / name) {
  std::string shell = "sh";
  std::string flag = "-c";
  std::string line = c10::str("cd '", folder.string(), "' && exec env ", command, " >", name,
                              ".out 2>", name, ".err");
  const std::array<char*, 4> words{shell.data(), flag.data(), line.data(), nullptr};
  TORCH_CHECK(posix_spawnp(&id_, "sh", nullptr, nullptr, words.data(), environ) == 0,
              "cannot run sh");
}

Process::~Process() {
  if (id_ != 0) {
    send(SIGKILL);
    wait();
  }
}

void Process::send(int signal) const {
  if (id_ != 0) {
    kill(id_, signal);
  }
}

int Process::wait() {
  int status = 0;
  waitpid(std::exchange(id_, 0), &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

std::string Process::output() const { return read_all(logs_.string() + ".out"); }

std::string Process::errors() const { return read_all(logs_.string() + ".err"); }

void require_gloo() {
  if (!OFFGRID_GLOO) {
    GTEST_SKIP() << "built without Gloo's headers";
  }
  c10::utils::set_env("GLOO_SOCKET_IFNAME", "lo");
}

int free_port() {
  const int descriptor = socket(AF_INET, SOCK_STREAM, 0);
  // The store listens on every address, so its port must be free on all of them.
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_ANY)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  const bool is_bound =
      bind(descriptor, generic, size) == 0 && getsockname(descriptor, generic, &size) == 0;
  ::close(descriptor);
  TORCH_CHECK(is_bound, "no port is free");
  return ntohs(address.sin_port);
}

bool eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(2);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) {
      return false;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

std::string read_all(const std::filesystem::path& path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

}  // namespace offgrid::test
