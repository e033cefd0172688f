// Ctrl-C and SIGTERM as a request to stop after the current step.
#pragma once

#include <stdexcept>
#include <string>

namespace offgrid::examples {

void catch_stop_signals();

// The number of the last one caught, or 0.
int stop_signal();

// Ends the program with the status that the signal would have given.
struct Stopped : std::runtime_error {
  Stopped(const std::string& message, int signal) : runtime_error(message), status(128 + signal) {}
  int status;
};

}  // namespace offgrid::examples
