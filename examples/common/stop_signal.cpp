#include "common/stop_signal.h"

#include <atomic>
#include <csignal>

namespace offgrid::examples {
namespace {

std::atomic<int> caught{0};

void note_signal(int signal) { caught = signal; }

}  // namespace

void catch_stop_signals() {
  struct sigaction action{};
  action.sa_handler = note_signal;
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
  action.sa_flags |= SA_RESETHAND;  // a second Ctrl-C does not wait
  sigaction(SIGINT, &action, nullptr);
  std::signal(SIGPIPE, SIG_IGN);  // a reader of the progress that leaves must not cost the run
}

int stop_signal() { return caught; }

}  // namespace offgrid::examples
